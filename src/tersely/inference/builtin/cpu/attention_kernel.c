/* One decoding step's attention over the KV cache, for the CPU.
 *
 * Compiled for one model: HEAD (its size), KV_HEADS, GROUP (query heads a key head), BLOCK (tokens) and BF16
 * (whether the blocks hold bf16). All arithmetic is fp32. attention_kernel.py builds and calls it.
 */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__) && HEAD % 16 == 0
#define LANES 16
#elif defined(__AVX__) && HEAD % 8 == 0
#define LANES 8
#else
#define LANES 4
#endif

/* A task's query heads share each load of a key or a value; their sums must fit in the registers. */
#define SHARING (GROUP % 3 == 0 ? 3 : GROUP % 2 == 0 ? 2 : 1)
#define SPAN (HEAD % (4 * LANES) == 0 ? 4 : 1)
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

#if BF16
typedef uint16_t stored;
static inline floats load(const stored *from) {
    ints bits;
    EACH(lane, LANES) bits[lane] = from[lane];
    return (floats)(bits << 16);
}
#else
typedef float stored;
static inline floats load(const stored *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}
#endif

/* Row r reads blocks[starts[r]] up to blocks[starts[r + 1]]. */
typedef struct {
    const stored *keys;   /* [layer, block, kv head, HEAD, BLOCK] */
    const stored *values; /* [layer, block, kv head, BLOCK, HEAD] */
    const int32_t *starts, *blocks, *filled;
    int64_t layer_size;
} Cache;

/* A softmax in the making: the largest score so far, and sums of weights that are relative to it. */
typedef struct {
    float largest;
    floats total, mixed[HEAD / LANES];
} Running;

static inline floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

/* For x <= 0: 2^n times the Taylor series of what is left, good to the last bit or two. */
static inline floats exponential(floats x) {
    x = choose(x < -87.0f, (floats){0} - 87.0f, x);
    ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, ints);
    floats whole = __builtin_convertvector(n, floats);
    floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    floats series = (floats){0} + 1.0f;
    EACH(i, 7) series = 1.0f + series * (rest * (1.0f / (7 - i)));
    return series * (floats)((n + 127) << 23);
}

static inline void weigh(floats *scores, int filled, Running *running) {
    ints place;
    EACH(lane, LANES) place[lane] = lane;
    floats tops = (floats){0} + running->largest;
    EACH(v, BLOCK / LANES) {
        scores[v] = choose(place + v * LANES < filled, scores[v], (floats){0} - __builtin_inff());
        tops = choose(scores[v] > tops, scores[v], tops);
    }
    float largest = tops[0];
    EACH(lane, LANES) largest = tops[lane] > largest ? tops[lane] : largest;
    if (largest > running->largest) {
        floats shrink = exponential((floats){0} + (running->largest - largest));
        running->largest = largest;
        running->total *= shrink;
        EACH(v, HEAD / LANES) running->mixed[v] *= shrink;
    }
    EACH(v, BLOCK / LANES) running->total += scores[v] = exponential(scores[v] - largest);
}

static inline void read_block(
    const float *queries, const stored *keys, const stored *values, int filled, float scale, Running *running
) {
    floats sums[SHARING][BLOCK / LANES] = {0}, weights[SHARING][BLOCK / LANES];
    for (int d = 0; d < HEAD; d++) {
        __builtin_prefetch(values + d * BLOCK), __builtin_prefetch(values + d * BLOCK + BLOCK / 2);
        EACH(v, BLOCK / LANES) {
            floats key = load(keys + d * BLOCK + v * LANES);
            EACH(h, SHARING) sums[h][v] += queries[h * HEAD + d] * key;
        }
    }
    EACH(h, SHARING) EACH(v, BLOCK / LANES) weights[h][v] = sums[h][v] * scale;
    EACH(h, SHARING) weigh(weights[h], filled, &running[h]);

    for (int first = 0; first < HEAD / LANES; first += SPAN) {
        floats mixed[SHARING][SPAN];
        EACH(h, SHARING) EACH(v, SPAN) mixed[h][v] = running[h].mixed[first + v];
        for (int t = 0; t < filled; t++) {
            EACH(v, SPAN) {
                floats value = load(values + t * HEAD + (first + v) * LANES);
                EACH(h, SHARING) mixed[h][v] += ((const float *)weights[h])[t] * value;
            }
        }
        EACH(h, SHARING) EACH(v, SPAN) running[h].mixed[first + v] = mixed[h][v];
    }
}

/* `queries` and `out` are [row, head, HEAD]. */
void attend(
    const float *queries, float *out, const Cache *cache, int layer, int rows, float scale, int threads
) {
    /* Sequences are the inner index, so that a group's prompt stays in the CPU's cache for the next. */
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
    for (int task = 0; task < rows * KV_HEADS * GROUP / SHARING; task++) {
        int row = task % rows, head = task / rows * SHARING;
        int64_t at = ((int64_t)row * KV_HEADS * GROUP + head) * HEAD;
        Running running[SHARING] = {0};
        EACH(h, SHARING) running[h].largest = -__builtin_inff();
        for (int i = cache->starts[row]; i < cache->starts[row + 1]; i++) {
            int64_t block = cache->blocks[i];
            int64_t from = layer * cache->layer_size + (block * KV_HEADS + head / GROUP) * BLOCK * HEAD;
            const stored *keys = cache->keys + from, *values = cache->values + from;
            read_block(queries + at, keys, values, cache->filled[block], scale, running);
        }
        EACH(h, SHARING) {
            float total = 0;
            EACH(lane, LANES) total += running[h].total[lane];
            EACH(v, HEAD / LANES) running[h].mixed[v] /= total;
            memcpy(out + at + h * HEAD, running[h].mixed, sizeof running[h].mixed);
        }
    }
}
