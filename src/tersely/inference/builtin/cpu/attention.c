/* One decoding step's attention over the KV cache, for the CPU.
 *
 * Compiled for one model: HEAD (its size), KV_HEADS, GROUP (query heads a key head), BLOCK (tokens) and BF16
 * (whether the blocks hold bf16). All arithmetic is fp32. attention.py builds and calls it.
 */

#if defined(__AVX512F__) && HEAD % 16 == 0
#define LANES 16
#elif defined(__AVX__) && HEAD % 8 == 0
#define LANES 8
#else
#define LANES 4
#endif
#include "vectors.h"

/* A task's query heads share each load of a key or a value; their sums must fit in the registers. */
#define SHARING (GROUP % 4 == 0 && LANES == 16 ? 4 : GROUP % 3 == 0 ? 3 : GROUP % 2 == 0 ? 2 : 1)
#define SPAN (HEAD % (4 * LANES) == 0 ? 4 : 1)

#if BF16
typedef uint16_t stored;
static inline floats load(const stored *from) {
    ints bits;
    EACH(lane, LANES) bits[lane] = from[lane];
    return (floats)(bits << 16);
}
static inline stored narrow(float value) { /* to the nearest, and a tie to the even one */
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float stored;
static inline floats load(const stored *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}
static inline stored narrow(float value) { return value; }
#endif

/* Row r has blocks[starts[r]] onwards: those of a prompt of prompts[r] tokens, and then those of its
 * response, which starts in a new block and has lengths[r] tokens with the row's own.
 */
typedef struct {
    stored *keys;   /* [layer, block, kv head, HEAD, BLOCK] */
    stored *values; /* [layer, block, kv head, BLOCK, HEAD] */
    const int32_t *starts, *blocks, *prompts, *lengths;
    int64_t layer_size;
} Cache;

static inline int blocks_for(int tokens) { return (tokens + BLOCK - 1) / BLOCK; }

static inline int64_t locate(const Cache *cache, int layer, int row, int index, int kv_head) {
    int64_t block = cache->blocks[cache->starts[row] + index];
    return layer * cache->layer_size + (block * KV_HEADS + kv_head) * BLOCK * HEAD;
}

/* A softmax in the making: the largest score so far, and sums of weights that are relative to it. */
typedef struct {
    float largest;
    floats total, mixed[HEAD / LANES];
} Running;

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

static inline void fetch(const stored *from) {
    EACH(line, BLOCK * (int)sizeof(stored) / 64) __builtin_prefetch((const char *)from + 64 * line, 0, 2);
}

/* Meanwhile it fetches the keys and values that lie `ahead` of these, which are the next to be read. */
static inline void read_block(
    const float *queries, const stored *keys, const stored *values, int64_t ahead, int filled, float scale,
    Running *running
) {
    floats sums[SHARING][BLOCK / LANES] = {0}, weights[SHARING][BLOCK / LANES];
    for (int d = 0; d < HEAD; d++) {
        fetch(keys + ahead + d * BLOCK);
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
            EACH(line, (SPAN * LANES * (int)sizeof(stored) + 63) / 64)
                __builtin_prefetch((const char *)(values + ahead + t * HEAD + first * LANES) + 64 * line, 0, 2);
            EACH(v, SPAN) {
                floats value = load(values + t * HEAD + (first + v) * LANES);
                EACH(h, SHARING) mixed[h][v] += ((const float *)weights[h])[t] * value;
            }
        }
        EACH(h, SHARING) EACH(v, SPAN) running[h].mixed[first + v] = mixed[h][v];
    }
}

static inline void cache_row(const float *heads, const Cache *cache, int layer, int row) {
    int place = cache->lengths[row] - 1, index = blocks_for(cache->prompts[row]) + place / BLOCK;
    for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {
        const float *key = heads + (KV_HEADS * GROUP + kv_head) * HEAD, *value = key + KV_HEADS * HEAD;
        int64_t at = locate(cache, layer, row, index, kv_head);
        for (int d = 0; d < HEAD; d++) cache->keys[at + d * BLOCK + place % BLOCK] = narrow(key[d]);
        for (int d = 0; d < HEAD; d++) cache->values[at + place % BLOCK * HEAD + d] = narrow(value[d]);
    }
}

static inline void attend_heads(
    const float *queries, float *out, const Cache *cache, int layer, int row, int kv_head, float scale
) {
    Running running[SHARING] = {0};
    EACH(h, SHARING) running[h].largest = -__builtin_inff();
    int prompt_blocks = blocks_for(cache->prompts[row]), count = prompt_blocks + blocks_for(cache->lengths[row]);
    for (int i = 0; i < count; i++) {
        int left = i < prompt_blocks ? cache->prompts[row] - i * BLOCK : cache->lengths[row] - (i - prompt_blocks) * BLOCK;
        int64_t at = locate(cache, layer, row, i, kv_head);
        int64_t ahead = locate(cache, layer, row, i + 1 < count ? i + 1 : i, kv_head) - at;
        read_block(queries, cache->keys + at, cache->values + at, ahead, left < BLOCK ? left : BLOCK, scale, running);
    }
    EACH(h, SHARING) {
        float total = 0;
        EACH(lane, LANES) total += running[h].total[lane];
        EACH(v, HEAD / LANES) running[h].mixed[v] /= total;
        memcpy(out + h * HEAD, running[h].mixed, sizeof running[h].mixed);
    }
}

/* `heads` is [row, query heads then key heads then value heads, HEAD], and `out` is [row, query head, HEAD]. */
void attend(const float *heads, float *out, const Cache *cache, int layer, int rows, float scale, int threads) {
    const int64_t width = (GROUP + 2) * KV_HEADS * HEAD;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int row = 0; row < rows; row++) cache_row(heads + row * width, cache, layer, row);
        /* Rows are the inner index, so that a prompt that they share stays in the CPU's cache for the next. */
#pragma omp for schedule(guided) nowait
        for (int task = 0; task < rows * KV_HEADS * GROUP / SHARING; task++) {
            int64_t row = task % rows, head = task / rows * SHARING;
            float *own = out + (row * KV_HEADS * GROUP + head) * HEAD;
            attend_heads(heads + row * width + head * HEAD, own, cache, layer, row, head / GROUP, scale);
        }
    }
}
