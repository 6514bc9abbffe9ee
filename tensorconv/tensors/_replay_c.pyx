"""Executes the calls that a graph was compiled to. `_replay_py.py` is the specification.

A program first runs as a generic plan, which makes each call as it is. When it has run repeatedly,
`native.planner` specializes it to the memory layout of the inputs.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.math cimport isnormal
from libc.string cimport memcpy

from tensorconv._cpython cimport (
    NONE, call_vector, free_ref_stack, get_float_value, get_sequence_items, get_sequence_length,
    init_ref_stack, move_refs_to_sequence, new_list, new_ref, push_owned_ref, push_ref,
    push_sequence_items, replace_ref, reserve_refs,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray, make_array

from tensorconv.errors import StateError, describe
from tensorconv.tensors.memory import copy_with_strides
from tensorconv.tensors.native import encoding

ctypedef cnp.npy_intp intp

cdef extern from "tensors/_loops.h":
    ctypedef void (*InnerLoop "tc_inner_loop")(char**, intp*, intp*, void*) noexcept nogil
    InnerLoop find_loop "tc_find_loop"(const char*)

cdef extern from "numpy/ufuncobject.h":
    """
    #define tc_get_ufunc_loop(ufunc, i) ((tc_inner_loop)((PyUFuncObject *)(ufunc))->functions[i])
    #define tc_get_loop_data(ufunc, i) \\
        (((PyUFuncObject *)(ufunc))->data ? ((PyUFuncObject *)(ufunc))->data[i] : NULL)
    """
    InnerLoop get_ufunc_loop "tc_get_ufunc_loop"(object, int)
    void* get_loop_data "tc_get_loop_data"(object, int)
    int clear_float_errors "PyUFunc_getfperr"() noexcept nogil  # Returns the flags that were set.
    int report_float_errors "PyUFunc_GiveFloatingpointErrors"(const char*, int) except -1
    object make_scalar "PyArray_Scalar"(void*, cnp.dtype, void*)
    void read_scalar "PyArray_ScalarAsCtype"(object, void*)

cnp.import_array()
cnp.import_ufunc()

cdef enum:
    LOOP, MOVE, ADD, SUBTRACT, MULTIPLY, DIVIDE, BLOCKS, CALL, FREE, ALLOCATE, BIND, BOX, UNBOX

cdef enum:
    MAX_OPERANDS = 4
    MAX_BLOCKED_LOOPS = 64
    MAX_PLANS = 4
    FIXED_BASES = 2  # The absolute base and the arena precede the bases of the registers.
    STACK_WORDS = 512
    ALIGNMENT = 32

if (UNBOX + 1, MAX_BLOCKED_LOOPS) != (len(encoding.Opcode), encoding.MAX_BLOCKED_LOOPS):
    raise ImportError("the extensions were built from another version of tensorconv")


cdef struct Instruction:
    int opcode
    int operand_count
    int reported_errors  # A mask of NumPy's floating-point error flags.
    int bases[MAX_OPERANDS]
    intp offsets[MAX_OPERANDS]
    InnerLoop function
    void* data
    intp* numbers  # See `encoding.Opcode`.
    PyObject* payload  # Borrowed from `Plan.retained`.
    intp advances[MAX_OPERANDS]


cdef inline char* get_address(Instruction* instruction, char** bases, int index) noexcept nogil:
    return <char*>(<size_t>bases[instruction.bases[index]] + <size_t>instruction.offsets[index])


cdef void run_outer_axes(
    Instruction* loop, char** start, intp* axis, intp rank, intp* dimensions, intp* steps
) noexcept nogil:
    """Call the inner loop for each index of `rank` outer axes, of which `axis` is the first."""
    cdef char* pointers[MAX_OPERANDS]
    cdef char* arguments[MAX_OPERANDS]
    cdef int i, count = loop.operand_count
    cdef intp _
    memcpy(pointers, start, sizeof(pointers))
    for _ in range(axis[0]):
        if rank > 1:
            run_outer_axes(loop, pointers, axis + 1 + count, rank - 1, dimensions, steps)
        else:
            memcpy(arguments, pointers, sizeof(pointers))  # A loop may advance its arguments.
            loop.function(arguments, dimensions, steps, loop.data)
        for i in range(count):
            pointers[i] += axis[1 + i]


cdef inline void run_loop(Instruction* loop, char** bases, intp block) noexcept nogil:
    cdef char* pointers[MAX_OPERANDS]
    cdef int i
    cdef intp outer_rank = loop.numbers[0]
    cdef intp* dimensions = loop.numbers + 2 + outer_rank * (1 + loop.operand_count)
    cdef intp* steps = dimensions + loop.numbers[1]
    for i in range(MAX_OPERANDS):
        pointers[i] = get_address(loop, bases, i) + block * loop.advances[i]
    if outer_rank:
        run_outer_axes(loop, pointers, loop.numbers + 2, outer_rank, dimensions, steps)
    else:
        loop.function(pointers, dimensions, steps, loop.data)


cdef inline int check_float_errors(Instruction* instruction) except -1:
    """Warn or raise as `np.errstate` says, if `instruction` set a floating-point flag."""
    cdef int errors = clear_float_errors() & instruction.reported_errors
    if errors:
        report_float_errors(<bytes>instruction.payload, errors)
        clear_float_errors()
    return 0


cdef int run_blocks(Instruction* loops, intp loop_count, intp block_count, char** bases) except -1:
    cdef int[MAX_BLOCKED_LOOPS] errors
    cdef intp i, block
    with nogil:
        for block in range(block_count):
            for i in range(loop_count):
                run_loop(loops + i, bases, block)
                errors[i] = clear_float_errors() | (errors[i] if block else 0)
    for i in range(loop_count):
        if errors[i] & loops[i].reported_errors:
            report_float_errors(<bytes>loops[i].payload, errors[i] & loops[i].reported_errors)
    clear_float_errors()
    return 0


cdef inline int store_scalar(Instruction* instruction, char** bases, double value) except -1:
    (<double*>get_address(instruction, bases, 2))[0] = value
    return 0 if isnormal(value) else check_float_errors(instruction)


cdef inline double load_scalar(Instruction* instruction, char** bases, int index) noexcept:
    return (<double*>get_address(instruction, bases, index))[0]


cdef inline bint has_layout(object value, Instruction* instruction) noexcept:
    """Return whether `value` is an ndarray with the layout of a BIND instruction."""
    if not is_exact_ndarray(value):
        return False
    cdef int axis, rank = cnp.PyArray_NDIM(<cnp.ndarray>value)
    cdef intp* shape = instruction.numbers + 2
    if rank != instruction.numbers[1] or not cnp.PyArray_ISALIGNED(<cnp.ndarray>value):
        return False
    for axis in range(rank):
        if (
            cnp.PyArray_DIM(<cnp.ndarray>value, axis) != shape[axis]
            or cnp.PyArray_STRIDE(<cnp.ndarray>value, axis) != shape[rank + axis]
        ):
            return False
    cdef PyObject* dtype = get_descr(<cnp.ndarray>value)
    return dtype == instruction.payload or cnp.PyArray_EquivTypes(
        <cnp.dtype>dtype, <cnp.dtype>instruction.payload
    )


cdef inline object allocate_array(Instruction* instruction):
    cdef int rank = <int>instruction.numbers[1]
    cdef intp* shape = instruction.numbers + 2
    return make_array(new_ref(instruction.payload), rank, shape, shape + rank, NULL, 0)


cdef object copy_to_layout(object value, Instruction* instruction):
    """Return the result of a kernel with the strides that it had in the planning run."""
    cdef intp axis, rank = instruction.numbers[1]
    shape = tuple([instruction.numbers[2 + axis] for axis in range(rank)])
    strides = [instruction.numbers[2 + rank + axis] for axis in range(rank)]
    dtype = <object>instruction.payload
    if getattr(value, "shape", None) != shape or value.dtype != dtype:
        reason = f"a kernel returned {describe(value)}, but its shape was {shape} and dtype {dtype}"
        raise StateError(reason, ())
    return copy_with_strides(value, strides)


cdef bint may_overlap(cnp.ndarray first, cnp.ndarray second) noexcept:
    """Return whether the address ranges of two arrays intersect."""
    cdef intp[2] low
    cdef intp[2] high
    compute_bounds(first, &low[0], &high[0])
    compute_bounds(second, &low[1], &high[1])
    return low[0] < high[1] and low[1] < high[0]


cdef inline void compute_bounds(cnp.ndarray array, intp* low, intp* high) noexcept:
    cdef int axis
    cdef intp extent
    low[0] = <intp>cnp.PyArray_BYTES(array)
    high[0] = low[0] + cnp.PyArray_ITEMSIZE(array)
    for axis in range(cnp.PyArray_NDIM(array)):
        extent = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        low[0] += min(extent, 0)
        high[0] += max(extent, 0)


@cython.final
@cython.internal
cdef class Plan:
    """An `encoding.EncodedPlan` as C structs. It is immutable, so threads can share it."""

    cdef Instruction* instructions  # The checks of the inputs, and then the program.
    cdef intp* numbers
    cdef intp* output_registers
    cdef intp* written_inputs
    cdef Py_ssize_t check_count, instruction_count, output_count, written_count
    cdef Py_ssize_t register_count, arena_size, max_argument_count
    cdef tuple constants
    cdef list retained

    def __cinit__(self, encoded):
        cdef list instructions = [*encoded.input_checks, *encoded.instructions]
        cdef list numbers = [number for source in instructions for number in source.numbers]
        cdef Py_ssize_t i, start = 0
        self.check_count, self.instruction_count = len(encoded.input_checks), len(instructions)
        self.output_count, self.written_count = len(encoded.outputs), len(encoded.written_inputs)
        self.register_count, self.arena_size = encoded.register_count, encoded.arena_size
        self.constants = encoded.constants
        self.retained = [source.payload for source in instructions]
        numbers += encoded.outputs + encoded.written_inputs
        self.instructions = <Instruction*>PyMem_Calloc(len(instructions), sizeof(Instruction))
        self.numbers = <intp*>PyMem_Calloc(len(numbers), sizeof(intp))
        if self.instructions == NULL or self.numbers == NULL:
            raise MemoryError
        for i in range(len(numbers)):
            self.numbers[i] = numbers[i]
        for i in range(len(instructions)):
            self.init_instruction(self.instructions + i, instructions[i], self.numbers + start)
            start += len(instructions[i].numbers)
        self.output_registers = self.numbers + start
        self.written_inputs = self.output_registers + self.output_count

    def __dealloc__(self):
        PyMem_Free(self.instructions)
        PyMem_Free(self.numbers)

    cdef int init_instruction(self, Instruction* target, object source, intp* numbers) except -1:
        cdef int i
        target.opcode, target.numbers = source.opcode, numbers
        target.operand_count = len(source.addresses)
        target.reported_errors = ~source.ignored_errors
        payload = source.payload
        target.payload = <PyObject*>payload
        for i in range(MAX_OPERANDS):
            address = source.addresses[i] if i < target.operand_count else (-FIXED_BASES, 0, 0)
            target.bases[i], target.offsets[i], target.advances[i] = address
        if type(source.function) is str:
            target.function = find_loop(source.function.encode())
        elif source.function is not None:
            ufunc, index = source.function
            target.function, target.data = get_ufunc_loop(ufunc, index), get_loop_data(ufunc, index)
        if target.opcode == LOOP and target.function == NULL:
            raise NotImplementedError(f"there is no inner loop {source.function}")
        if target.opcode == CALL:
            self.max_argument_count = max(self.max_argument_count, numbers[0])
        return 0

    cdef bint accepts(self, RefStack* inputs) noexcept:
        """Return whether `inputs` have the layouts that this plan was made for."""
        cdef Py_ssize_t i, j
        cdef Instruction* check
        cdef PyObject* written
        if inputs.size != self.check_count:
            return False
        for i in range(self.check_count):
            check = self.instructions + i
            if check.opcode == BIND:
                if not has_layout(<object>inputs.items[i], check):
                    return False
            elif <PyObject*>inputs.items[i].ob_type != check.payload:
                return False
        for i in range(self.written_count):
            written = inputs.items[self.written_inputs[i]]
            if not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>written):
                return False
            for j in range(self.check_count):
                if j != self.written_inputs[i] and self.instructions[j].opcode == BIND:
                    if may_overlap(<cnp.ndarray>written, <cnp.ndarray>inputs.items[j]):
                        return False
        return True

    cdef inline PyObject* get_object(self, PyObject** registers, intp index) noexcept:
        if index >= 0:
            return registers[index]
        return get_sequence_items(<PyObject*>self.constants)[~index]

    cdef int execute(self, RefStack* registers, RefStack* outputs) except -1:
        """Run with the inputs in `registers`, and push the outputs."""
        cdef double[STACK_WORDS] stack_memory
        cdef Py_ssize_t i, base_count = FIXED_BASES + self.register_count
        cdef size_t size = base_count * sizeof(char*) + ALIGNMENT + self.arena_size
        reserve_refs(registers, self.register_count + self.max_argument_count)
        while registers.size < self.register_count:
            push_owned_ref(registers, new_ref(NONE))
        cdef void* memory = <void*>stack_memory
        if size > sizeof(stack_memory):
            memory = PyMem_Malloc(size)
        if memory == NULL:
            raise MemoryError
        cdef char** bases = <char**>memory + FIXED_BASES
        cdef char* arena = <char*>(bases + self.register_count)
        bases[-2], bases[-1] = NULL, arena + ALIGNMENT - <size_t>arena % ALIGNMENT
        for i in range(self.check_count):
            if self.instructions[i].opcode == BIND:
                bases[i] = cnp.PyArray_BYTES(<cnp.ndarray>registers.items[i])
        try:
            self.run_instructions(registers.items, bases)
        finally:
            if memory != <void*>stack_memory:
                PyMem_Free(memory)
        for i in range(self.output_count):
            push_ref(outputs, <object>self.get_object(registers.items, self.output_registers[i]))
        return 0

    cdef int run_instructions(self, PyObject** registers, char** bases) except -1:
        cdef Instruction* step = self.instructions + self.check_count
        cdef Instruction* end = self.instructions + self.instruction_count
        cdef int opcode
        clear_float_errors()
        while step < end:
            opcode = step.opcode
            if opcode == LOOP:
                run_loop(step, bases, 0)
                if (<char*><bytes>step.payload)[0]:
                    check_float_errors(step)
            elif opcode == MOVE:
                memcpy(get_address(step, bases, 1), get_address(step, bases, 0), 8)
            elif opcode == ADD:
                store_scalar(step, bases, load_scalar(step, bases, 0) + load_scalar(step, bases, 1))
            elif opcode == SUBTRACT:
                store_scalar(step, bases, load_scalar(step, bases, 0) - load_scalar(step, bases, 1))
            elif opcode == MULTIPLY:
                store_scalar(step, bases, load_scalar(step, bases, 0) * load_scalar(step, bases, 1))
            elif opcode == DIVIDE:
                store_scalar(step, bases, load_scalar(step, bases, 0) / load_scalar(step, bases, 1))
            elif opcode == BLOCKS:
                run_blocks(step + 1, step.numbers[0], step.numbers[1], bases)
                step += step.numbers[0]
                PyErr_CheckSignals()
            elif opcode == CALL:
                self.call_kernel(step, registers)
            elif opcode == FREE:
                replace_ref(registers + step.numbers[0], None)
            else:
                transfer_object(step, registers + step.numbers[0], bases)
            step += 1
        return 0

    cdef int call_kernel(self, Instruction* call, PyObject** registers) except -1:
        cdef intp i, count = call.numbers[0], result_count = call.numbers[1]
        cdef intp* results = call.numbers + 2 + count
        cdef PyObject** arguments = registers + self.register_count  # Borrowed references.
        cdef PyObject* keywords = get_sequence_items(call.payload)[1]
        cdef Py_ssize_t keyword_count = get_sequence_length(keywords)
        for i in range(count):
            arguments[i] = self.get_object(registers, call.numbers[2 + i])
        result = call_vector(
            <object>get_sequence_items(call.payload)[0], arguments, count - keyword_count,
            keywords if keyword_count else NULL,
        )
        if result_count == 1:
            replace_ref(registers + results[0], result)
        else:
            for i in range(result_count):
                replace_ref(registers + results[i], result[i])
        PyErr_CheckSignals()
        clear_float_errors()
        return 0

    def run(self, list inputs not None):
        """Return the outputs for `inputs`, or `None` if their layouts are not this plan's."""
        cdef RefStack registers, outputs
        init_ref_stack(&registers)
        init_ref_stack(&outputs)
        try:
            push_sequence_items(inputs, &registers)
            if not self.accepts(&registers):
                return None
            self.execute(&registers, &outputs)
            return move_refs_to_sequence(&outputs, new_list(outputs.size))
        finally:
            free_ref_stack(&registers)
            free_ref_stack(&outputs)


cdef int transfer_object(Instruction* step, PyObject** register, char** bases) except -1:
    """Execute an instruction that links the object in `register` to memory."""
    if step.opcode == BOX:
        scalar = make_scalar(get_address(step, bases, 0), <cnp.dtype>step.payload, NULL)
        replace_ref(register, scalar)
    elif step.opcode == UNBOX:
        if <PyObject*>register[0].ob_type != step.payload:
            reason = f"a kernel returned {describe(<object>register[0])}"
            raise StateError(f"{reason}, but its type was {<object>step.payload}", ())
        if <object>step.payload is float:
            (<double*>get_address(step, bases, 0))[0] = get_float_value(register[0])
        else:
            read_scalar(<object>register[0], get_address(step, bases, 0))
    else:
        if step.opcode == ALLOCATE:
            replace_ref(register, allocate_array(step))
        elif not has_layout(<object>register[0], step):
            replace_ref(register, copy_to_layout(<object>register[0], step))
        bases[step.numbers[0]] = cnp.PyArray_BYTES(<cnp.ndarray>register[0])
    return 0


@cython.final
cdef class Program:
    def __init__(self, slots, calls, outputs):
        self.slots, self.calls, self.outputs = tuple(slots), tuple(calls), tuple(outputs)
        self.generic_plan = Plan(encoding.encode_generic_plan(self.slots, self.calls, self.outputs))
        self.plans, self.planning_threshold = [], 2

    cdef int execute(self, RefStack* inputs, RefStack* outputs) except -1:
        """Run on `inputs`, which then holds unspecified values, and push the outputs."""
        cdef Py_ssize_t i
        for plan in self.plans:
            if (<Plan>plan).accepts(inputs):
                return (<Plan>plan).execute(inputs, outputs)
        if not self.should_plan():
            return (<Plan>self.generic_plan).execute(inputs, outputs)
        from tensorconv.tensors.native.planner import build_plan

        values = [<object>inputs.items[i] for i in range(inputs.size)]
        results, plan = build_plan(Plan, self.slots, self.calls, self.outputs, values)
        if plan is not None:
            self.plans.append(plan)
        return push_sequence_items(results, outputs)

    cdef bint should_plan(self) noexcept:
        """Count a run that no plan accepts. Planning backs off, as layouts may keep changing."""
        with cython.critical_section(self):
            self.generic_run_count += 1
            if self.generic_run_count < self.planning_threshold or len(self.plans) >= MAX_PLANS:
                return False
            self.planning_threshold *= 16
            return True

    def run(self, list inputs not None):
        cdef RefStack registers, outputs
        init_ref_stack(&registers)
        init_ref_stack(&outputs)
        try:
            push_sequence_items(inputs, &registers)
            self.execute(&registers, &outputs)
            return move_refs_to_sequence(&outputs, new_list(outputs.size))
        finally:
            free_ref_stack(&registers)
            free_ref_stack(&outputs)
