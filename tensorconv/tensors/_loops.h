/* Inner loops that NumPy does not export, with the signature of a ufunc's. */
#ifndef TENSORCONV_LOOPS_H
#define TENSORCONV_LOOPS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "numpy/ndarraytypes.h"

typedef void (*tc_inner_loop)(char **, const npy_intp *, const npy_intp *, void *);

typedef struct {
    double real, imaginary;
} tc_complex;

#define TC_LOOP(name) \
    static void tc_##name(char **args, const npy_intp *dimensions, const npy_intp *steps, void *data)

/* The compiler vectorizes the first two branches. */
#define TC_UNARY_LOOP(name, Source, Target, convert) \
    TC_LOOP(name) { \
        const npy_intp count = dimensions[0], source_step = steps[0], target_step = steps[1]; \
        const char *source = args[0]; \
        char *target = args[1]; \
        npy_intp i; \
        if (source_step == sizeof(Source) && target_step == sizeof(Target)) { \
            for (i = 0; i < count; i++) convert(((Target *)target)[i], ((const Source *)source)[i]); \
        } else if (source_step == 0 && target_step == sizeof(Target)) { \
            const Source value = *(const Source *)source; \
            for (i = 0; i < count; i++) convert(((Target *)target)[i], value); \
        } else { \
            for (i = 0; i < count; i++, source += source_step, target += target_step) \
                convert(*(Target *)target, *(const Source *)source); \
        } \
    }

#define TC_ASSIGN(target, source) ((target) = (source))
#define TC_ASSIGN_TRUTH(target, source) ((target) = (source) != 0)
#define TC_ASSIGN_REAL(target, source) ((target).real = (source), (target).imaginary = 0)

/* `steps` has a source offset and a target offset for each element. */
#define TC_MOVE_LOOPS(size, Item) \
    TC_UNARY_LOOP(copy_##size, Item, Item, TC_ASSIGN) \
    TC_LOOP(gather_##size) { \
        const char *source = args[0]; \
        char *target = args[1]; \
        for (npy_intp i = 0, count = dimensions[0]; i < count; i++) \
            memcpy(target + steps[2 * i + 1], source + steps[2 * i], size); \
    }

/* It does not branch on the condition, which a predictor could not learn. */
#define TC_SELECT_LOOP(size, Word) \
    TC_LOOP(select_##size) { \
        const char *condition = args[0], *first = args[1], *second = args[2]; \
        char *target = args[3]; \
        const npy_intp s0 = steps[0], s1 = steps[1], s2 = steps[2], s3 = steps[3]; \
        for (npy_intp i = 0, count = dimensions[0]; i < count; i++) { \
            const Word mask = -(Word)(condition[i * s0] != 0); \
            *(Word *)(target + i * s3) = \
                (*(const Word *)(first + i * s1) & mask) | (*(const Word *)(second + i * s2) & ~mask); \
        } \
    }

TC_MOVE_LOOPS(1, uint8_t)
TC_MOVE_LOOPS(2, uint16_t)
TC_MOVE_LOOPS(4, uint32_t)
TC_MOVE_LOOPS(8, uint64_t)
TC_MOVE_LOOPS(16, tc_complex)
TC_SELECT_LOOP(4, int32_t)
TC_SELECT_LOOP(8, int64_t)
TC_UNARY_LOOP(cast_b1_i8, uint8_t, int64_t, TC_ASSIGN_TRUTH)
TC_UNARY_LOOP(cast_b1_f4, uint8_t, float, TC_ASSIGN_TRUTH)
TC_UNARY_LOOP(cast_b1_f8, uint8_t, double, TC_ASSIGN_TRUTH)
TC_UNARY_LOOP(cast_i4_i8, int32_t, int64_t, TC_ASSIGN)
TC_UNARY_LOOP(cast_i4_f4, int32_t, float, TC_ASSIGN)
TC_UNARY_LOOP(cast_i4_f8, int32_t, double, TC_ASSIGN)
TC_UNARY_LOOP(cast_i8_f4, int64_t, float, TC_ASSIGN)
TC_UNARY_LOOP(cast_i8_f8, int64_t, double, TC_ASSIGN)
TC_UNARY_LOOP(cast_f4_f8, float, double, TC_ASSIGN)
TC_UNARY_LOOP(cast_f8_f4, double, float, TC_ASSIGN)
TC_UNARY_LOOP(cast_f8_c16, double, tc_complex, TC_ASSIGN_REAL)

/* For one element. */
TC_LOOP(power_f8) { *(double *)args[2] = pow(*(double *)args[0], *(double *)args[1]); }

/* Return the loop with this name, or NULL. */
static tc_inner_loop tc_find_loop(const char *name) {
#define TC_ENTRY(name) {#name, tc_##name}
    static const struct {
        const char *name;
        tc_inner_loop function;
    } loops[] = {
        TC_ENTRY(copy_1), TC_ENTRY(copy_2), TC_ENTRY(copy_4), TC_ENTRY(copy_8), TC_ENTRY(copy_16),
        TC_ENTRY(gather_1), TC_ENTRY(gather_2), TC_ENTRY(gather_4), TC_ENTRY(gather_8),
        TC_ENTRY(gather_16), TC_ENTRY(select_4), TC_ENTRY(select_8), TC_ENTRY(cast_b1_i8),
        TC_ENTRY(cast_b1_f4), TC_ENTRY(cast_b1_f8), TC_ENTRY(cast_i4_i8), TC_ENTRY(cast_i4_f4),
        TC_ENTRY(cast_i4_f8), TC_ENTRY(cast_i8_f4), TC_ENTRY(cast_i8_f8), TC_ENTRY(cast_f4_f8),
        TC_ENTRY(cast_f8_f4), TC_ENTRY(cast_f8_c16), TC_ENTRY(power_f8),
    };
    for (size_t i = 0; i < sizeof loops / sizeof *loops; i++)
        if (strcmp(name, loops[i].name) == 0) return loops[i].function;
    return NULL;
}

#endif
