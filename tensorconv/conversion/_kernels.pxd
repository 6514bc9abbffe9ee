# The loops of the checked cast. Each returns whether every value was preserved, and the common
# ones have no branch, so that the C compiler can vectorize them.

from libc.math cimport INFINITY, fabs, rint
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset


cdef extern from *:
    # Adding 1.5 * 2**52 leaves a small integer in the low bits of a double, with no undefined cast.
    const double SHIFT "6755399441055744.0"

ctypedef fused Source:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double

ctypedef fused Target:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double

ctypedef fused Word:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef inline uint64_t get_double_bits(double value) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    return bits


cdef inline double make_double(uint64_t bits) noexcept nogil:
    cdef double value
    memcpy(&value, &bits, 8)
    return value


cdef inline uint32_t get_float_bits(float value) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &value, 4)
    return bits


cdef inline float make_float(uint32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


cdef inline float decode_float16(uint32_t half) noexcept nogil:
    cdef uint32_t normal = (half & 0x7FFF) << 13, exponent = half & 0x7C00
    cdef float subnormal = <float><int32_t>(half & 0x3FF) * <float>5.9604644775390625e-08  # 2**-24.
    normal += (255 - 31 if exponent == 0x7C00 else 127 - 15) << 23
    return make_float((normal if exponent else get_float_bits(subnormal)) | (half & 0x8000) << 16)


cdef inline double get_integer_limit(size_t itemsize, bint is_signed) noexcept nogil:
    """Return the maximum of an integer type, plus one."""
    return 2.0 * <double>(<uint64_t>1 << (8 * itemsize - 1 - is_signed))


cdef inline bint cast_numbers(
    Source* values, Target* out, Py_ssize_t count, bint allows_rounding
) noexcept nogil:
    cdef Py_ssize_t i
    cdef size_t bits
    cdef uint64_t offset, shifted, high_bits = 0, fractions = 0
    cdef Source source_limit, source_bits = 0
    cdef Target result, target_limit
    cdef int32_t has_infinity = 0
    if Source is float or Source is double:
        if Target is float or Target is double:
            for i in range(count):
                out[i] = result = <Target>values[i]
                has_infinity |= (result == <Target>INFINITY) | (result == -<Target>INFINITY)
            for i in range(count if has_infinity or not allows_rounding else 0):
                if out[i] != values[i] and values[i] == values[i]:
                    if not allows_rounding or fabs(out[i]) == INFINITY:
                        return False
            return True
        else:
            bits = 51 if sizeof(Target) == 8 else 8 * sizeof(Target)
            offset = <uint64_t>1 << (bits - 1) if <Target>-1 < 0 else 0
            for i in range(count):
                shifted = get_double_bits(<double>values[i] + SHIFT)
                out[i] = <Target>(shifted - get_double_bits(SHIFT))
                high_bits |= shifted - get_double_bits(SHIFT) + offset
                fractions |= get_double_bits(make_double(shifted) - SHIFT - <double>values[i])
            if fractions << 1 == 0 and high_bits >> bits == 0:
                return True
            source_limit = <Source>get_integer_limit(sizeof(Target), <Target>-1 < 0)
            for i in range(count):
                if not (-source_limit if <Target>-1 < 0 else 0) <= values[i] < source_limit:
                    return False
                out[i] = result = <Target>values[i]
                if <Source>result != values[i]:
                    return False
            return True
    elif Target is float or Target is double:
        bits = 24 if Target is float else 53  # Every integer of this many bits is exact.
        offset = <uint64_t>1 << bits if <Source>-1 < 0 else 0
        for i in range(count):
            out[i] = <Target>values[i]
            if sizeof(Source) >= sizeof(Target):
                high_bits |= <uint64_t>values[i] + offset
        target_limit = <Target>get_integer_limit(sizeof(Source), <Source>-1 < 0)
        for i in range(0 if allows_rounding or high_bits >> bits >> (offset != 0) == 0 else count):
            if out[i] >= target_limit or <Source>out[i] != values[i]:
                return False
        return True
    else:
        # Both types represent the `2 ** bits` values from `-offset` up.
        bits = min(8 * sizeof(Source) - (<Source>-1 < 0), 8 * sizeof(Target) - (<Target>-1 < 0))
        offset = <uint64_t>1 << bits if <Source>-1 < 0 and <Target>-1 < 0 else 0
        for i in range(count):
            out[i] = <Target>values[i]
            source_bits |= <Source>(<uint64_t>values[i] + offset)
        bits += offset != 0
        return bits >= 8 * sizeof(Source) or <uint64_t>source_bits >> bits == 0


cdef inline bint cast_to_bool(Source* values, uint8_t* out, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef Source invalid = 0
    for i in range(count):
        if Source is float or Source is double:
            out[i] = values[i] != 0
            invalid = invalid if (values[i] == 0) | (values[i] == 1) else 1
        else:
            out[i] = <uint8_t>values[i]
            invalid |= values[i] & ~<Source>1
    return invalid == 0


cdef inline bint cast_to_float16(
    Source* values, uint16_t* out, Py_ssize_t count, bint allows_rounding
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double value
    cdef uint64_t bits
    cdef uint16_t sign
    for i in range(count):
        value = <double>values[i]
        bits = get_double_bits(value)
        sign = <uint16_t>(bits >> 48) & 0x8000
        bits &= ~(<uint64_t>1 << 63)
        if fabs(value) < 6.103515625e-05:  # Below 2**-14 the step is 2**-24.
            out[i] = sign | <uint16_t>rint(fabs(value) * 16777216.0)
        elif fabs(value) < 65520.0:
            bits += (<uint64_t>1 << 41) - 1 + (bits >> 42 & 1)  # To nearest, ties to even.
            out[i] = sign | <uint16_t>((bits >> 42) - ((1023 - 15) << 10))
        elif value != value or fabs(value) == INFINITY:
            out[i] = sign | (0x7E00 if value != value else 0x7C00)
        else:
            return False
        if not allows_rounding and decode_float16(out[i]) != value and value == value:
            return False
    return True


cdef inline uint32_t round_to_odd(Source value) noexcept nogil:
    """Return the bits of a float32 that rounds to a narrower type as `value` itself would."""
    cdef double wide = <double>value
    cdef float nearest
    if Source is float:
        return get_float_bits(value)
    else:
        if Source is int64_t or Source is uint64_t:
            if fabs(wide) >= 9007199254740992.0 and value & 0x7FF:  # 2**53: `wide` was rounded.
                wide = <double>(value & ~<Source>0x7FF | 0x800)
        nearest = <float>wide
        return get_float_bits(nearest) - (fabs(nearest) > fabs(wide)) | (nearest != wide)


cdef inline bint cast_to_bfloat16(
    Source* values, uint16_t* out, Py_ssize_t count, bint allows_rounding
) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t bits, rounded, overflows = 0, dropped_bits = 0
    for i in range(count):
        bits = round_to_odd(values[i])
        bits = bits & 0x80000000u | 0x7FC00000 if bits & 0x7FFFFFFF > 0x7F800000 else bits
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        overflows |= (rounded & 0x7F800000 == 0x7F800000) & (bits & 0x7F800000 != 0x7F800000)
        dropped_bits |= bits
        out[i] = rounded >> 16
    return not overflows and (allows_rounding or dropped_bits & 0xFFFF == 0)


cdef inline void gather_words(
    Word* out, char* data, Py_ssize_t count, Py_ssize_t stride
) noexcept nogil:
    """Copy `count` elements that lie `stride` bytes apart. Neither side needs to be aligned."""
    cdef Py_ssize_t i, j, _
    for _ in range(count // 4):
        for j in range(4):
            memcpy(out + j, data + j * stride, sizeof(Word))
        out, data = out + 4, data + 4 * stride
    for i in range(count % 4):
        memcpy(out + i, data + i * stride, sizeof(Word))


cdef inline void fill_words(
    Word* out, uint8_t* mask, uint8_t mask_bits, Py_ssize_t count, void* element
) noexcept nogil:
    """Store `element` wherever `mask` has one of `mask_bits`."""
    cdef Py_ssize_t i
    cdef Word word, selector
    memcpy(&word, element, sizeof(Word))
    for i in range(count):
        selector = -<Word>(mask[i] & mask_bits != 0)
        out[i] = out[i] & ~selector | word & selector


cdef inline void fill_where(
    char* out, uint8_t* mask, uint8_t mask_bits, Py_ssize_t count, void* element, size_t itemsize
) noexcept nogil:
    cdef Py_ssize_t i
    if itemsize == 8:
        fill_words(<uint64_t*>out, mask, mask_bits, count, element)
    elif itemsize == 4:
        fill_words(<uint32_t*>out, mask, mask_bits, count, element)
    elif itemsize == 2:
        fill_words(<uint16_t*>out, mask, mask_bits, count, element)
    elif itemsize == 1:
        fill_words(<uint8_t*>out, mask, mask_bits, count, element)
    else:
        for i in range(count):
            if mask[i] & mask_bits:
                memcpy(out + 16 * i, element, 16)


cdef inline void repeat_word(Word* out, Py_ssize_t count, void* element) noexcept nogil:
    cdef Py_ssize_t i
    cdef Word word
    memcpy(&word, element, sizeof(Word))
    if word == 0:
        memset(out, 0, count * sizeof(Word))
        return
    for i in range(count):
        out[i] = word


cdef inline void repeat_element(
    char* out, Py_ssize_t count, void* element, size_t itemsize
) noexcept nogil:
    cdef Py_ssize_t i
    if itemsize == 8:
        repeat_word(<uint64_t*>out, count, element)
    elif itemsize == 4:
        repeat_word(<uint32_t*>out, count, element)
    elif itemsize == 2:
        repeat_word(<uint16_t*>out, count, element)
    elif itemsize == 1:
        repeat_word(<uint8_t*>out, count, element)
    else:
        for i in range(count):
            memcpy(out + 16 * i, element, 16)
