"""Specializes a program to the memory layout of its inputs, for the compiled core.

`planner` executes the program once and follows the address and the strides of every array. Where
`lowering` knows a call, it becomes NumPy inner loops on those addresses (`emitter`), so that views
and scalars need no objects. `assembler` then assigns the memory and encodes the instructions.
"""
