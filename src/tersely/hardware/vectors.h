/* What the C kernels share: vectors of LANES words, which the including file defines. */
#include <stdint.h>
#include <string.h>

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE words load_words(const uint32_t *from) {
    words value;
    memcpy(&value, from, sizeof value);
#if defined(__AVX__)
    __asm__("" : "+v"(value)); /* or the compiler would load it again for each use */
#endif
    return value;
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

/* For x <= 0: 2^n times the Taylor series of what is left, good to the last bit or two. */
INLINE floats exponential(floats x) {
    x = choose(x < -87.0f, (floats){0} - 87.0f, x);
    ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, ints);
    floats whole = __builtin_convertvector(n, floats);
    floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    floats series = (floats){0} + 1.0f;
    EACH(i, 7) series = 1.0f + series * (rest * (1.0f / (7 - i)));
    return series * (floats)((n + 127) << 23);
}

#if defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>

/* A word holds two bf16 values. This multiplies each lane's two by those of `pair`, and adds both to the sum. */
INLINE floats add_products(floats sum, words pairs, uint32_t pair) {
    return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)((words){0} + pair));
}
#endif
