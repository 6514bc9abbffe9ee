/* Every use of a CPython internal, and the operations that differ in a free-threaded build. */
#ifndef TENSORCONV_CPYTHON_H
#define TENSORCONV_CPYTHON_H

#include <Python.h>
#include <stdint.h>
#include <string.h>

/* The layouts of dicts and ints below are those of CPython 3.14 and 3.15, and `_self_test_c.pyx`
 * verifies them at import. Later versions use the public API. */
#define TC_HAS_KNOWN_LAYOUT (PY_VERSION_HEX < 0x03100000)

/* Read an exact int of one digit without a call. Return 0 for a larger one. */
static inline int tc_read_compact_int(PyObject *integer, int64_t *value) {
    if (!PyUnstable_Long_IsCompact((PyLongObject *)integer)) return 0;
    *value = PyUnstable_Long_CompactValue((PyLongObject *)integer);
    return 1;
}

/* Store the absolute value of an exact int of 31 to 64 bits, and return its sign. Return 0 for any
 * other int. The public API takes 2.7 times as long on lists of timestamps or hashes. */
static inline int tc_read_int_magnitude(PyObject *integer, uint64_t *magnitude) {
#if TC_HAS_KNOWN_LAYOUT && PyLong_SHIFT == 30
    const digit *digits = ((PyLongObject *)integer)->long_value.ob_digit;
    uintptr_t tag = ((PyLongObject *)integer)->long_value.lv_tag;
    size_t digit_count = tag >> _PyLong_NON_SIZE_BITS;
    if (digit_count == 2 || (digit_count == 3 && digits[2] < 16)) {
        uint64_t high = digit_count == 3 ? (uint64_t)digits[2] << 60 : 0;
        *magnitude = high | (uint64_t)digits[1] << 30 | (uint64_t)digits[0];
        return 1 - (int)(tag & _PyLong_SIGN_MASK);
    }
#endif
    return 0;
}

typedef struct {
    PyObject *key, *value;
} tc_dict_entry;

/* Return the entry table of a dict that has only exact strings as keys and no deleted entry, or
 * NULL. In-place access is several times faster than the public API. */
static inline tc_dict_entry *tc_get_dict_entries(PyObject *dict) {
#if TC_HAS_KNOWN_LAYOUT && !defined(Py_GIL_DISABLED)
    struct {
        Py_ssize_t reference_count;
        uint8_t log2_size, log2_index_bytes, kind;
        uint32_t version;
        Py_ssize_t usable_count, entry_count;
    } keys;
    char *table = (char *)((PyDictObject *)dict)->ma_keys;
    memcpy(&keys, table, sizeof keys);
    if (keys.kind == 1 && keys.entry_count == ((PyDictObject *)dict)->ma_used)
        return (tc_dict_entry *)(table + sizeof keys + ((size_t)1 << keys.log2_index_bytes));
#endif
    return NULL;
}

/* Return a new reference, or NULL. An exception is set only if the lookup itself failed. */
static inline PyObject *tc_get_dict_item(PyObject *dict, PyObject *key) {
    PyObject *value;
    PyDict_GetItemRef(dict, key, &value);
    return value;
}

/* Return a new reference to an item of an exact list or tuple, or NULL if `index` is too large. */
static inline PyObject *tc_get_sequence_item(PyObject *sequence, Py_ssize_t index) {
#ifdef Py_GIL_DISABLED
    if (PyList_CheckExact(sequence)) {
        PyObject *item = PyList_GetItemRef(sequence, index);
        if (item == NULL) PyErr_Clear();
        return item;
    }
#endif
    if (index >= PySequence_Fast_GET_SIZE(sequence)) return NULL;
    return Py_NewRef(PySequence_Fast_ITEMS(sequence)[index]);
}

/* Return an instance of a subclass of tuple with `count` uninitialized items. */
static inline PyObject *tc_new_tuple_subclass(PyTypeObject *cls, Py_ssize_t count) {
    PyObject *tuple = cls->tp_alloc(cls, count);
    if (tuple != NULL) ((PyTupleObject *)tuple)->ob_hash = -1;
    return tuple;
}

/* A number unique to this class and its current attributes, or 0 if none is assigned. */
#define tc_get_type_version(cls) ((uint64_t)(cls)->tp_version_tag)

#define tc_set_docstring(function, text) (((PyCFunctionObject *)(function))->m_ml->ml_doc = (text))
#define tc_allocate_uninitialized(cls) PyObject_New(PyObject, cls)
#define tc_has_instance_dict(cls) ((cls)->tp_dictoffset != 0)
#define tc_get_ascii_data(text) ((const unsigned char *)((PyASCIIObject *)(text) + 1))

/* Make the interpreter call `self` through the function pointer at `field`, and with `is_method`
 * pass it the instance without creating a bound method. Cython has no syntax for either. A subclass
 * of `base` that overrides __call__ is not changed. */
static inline void tc_enable_vectorcall(PyObject *self, PyTypeObject *base, void *field, int is_method) {
    PyTypeObject *cls = Py_TYPE(self);
    if (cls->tp_call != base->tp_call || cls->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL) return;
    cls->tp_vectorcall_offset = (char *)field - (char *)self;
    cls->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | (is_method ? Py_TPFLAGS_METHOD_DESCRIPTOR : 0);
}

/* Return the C function that calls `callable`, for use in a loop. Only a Python function is called
 * directly, because that skips the interpreter's check of the result. */
typedef PyObject *(*tc_vectorcall)(PyObject *, PyObject **, size_t, PyObject *);
static inline tc_vectorcall tc_get_vectorcall(PyObject *callable) {
    vectorcallfunc direct = PyFunction_Check(callable) ? PyVectorcall_Function(callable) : NULL;
    return (tc_vectorcall)(direct ? direct : PyObject_Vectorcall);
}

/* Return whether a context variable has a value other than `default_value`. */
static inline int tc_is_context_var_set(PyObject *variable, PyObject *default_value) {
    PyObject *value = NULL;
    PyContextVar_Get(variable, default_value, &value);
    Py_XDECREF(value);
    return value != default_value;
}

#endif
