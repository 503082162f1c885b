/* Causal attention over the branches of a prefix tree, and its gradient, for a CPU with AVX-512 BF16.
 *
 * Compiled for one model: HEAD (its size), KV_HEADS and GROUP (query heads a key head). Tensors are bf16 and
 * [token, head, HEAD]. Scores and sums are fp32. branch_kernel.py builds and calls it.
 *
 * A row is one query head of one token. The kernel takes the rows of one key head a PANEL at a time, with a
 * row in each vector lane, so that a softmax never has to look across lanes.
 */
#define LANES 16
#include "vectors.h"

enum { PANEL = 2 * LANES, TILE = 8, WORDS = HEAD / 2 };

typedef uint16_t bf16;

/* Branch b has the queries from query_starts[b] and the keys from key_starts[b]. Its queries are its last. */
typedef struct {
    const bf16 *queries, *keys, *values;
    bf16 *mixed;
    float *log_sums; /* [token, query head] */
    const bf16 *mixed_grad;
    bf16 *queries_grad;
    float *context_grads; /* [share, keys or values, key head, token, HEAD], zeroed */
    const int64_t *query_starts, *key_starts;
    uint32_t *scratch; /* for each thread, (3 * WORDS + 3 * LANES) * padded_keys words */
    int64_t branches, shares, padded_keys, threads;
} Job;

/* The rows of one panel: where each lies, and the last key that it sees. Spare lanes repeat the last row. */
typedef struct {
    int64_t at[PANEL];
    ints last_key[2];
    int rows, keys;
} Panel;

/* sums[c] is the sum over w of the two vectors at wide[w * step], times the pair at[c * across + w * down]. */
INLINE void multiply(
    floats sums[TILE][2], const uint32_t *wide, int step, const uint32_t *at, int across, int down, int depth
) {
    EACH(c, TILE) EACH(v, 2) sums[c][v] = (floats){0};
    _Pragma("GCC unroll 2") for (int w = 0; w < depth; w++, wide += step, at += down) {
        words own[2] = {load_words(wide), load_words(wide + LANES)};
        EACH(c, TILE) EACH(v, 2) sums[c][v] = add_products(sums[c][v], own[v], at[c * across]);
    }
}

/* Round two vectors to bf16: one after the other, or with each lane's two values as a pair. */
INLINE words in_order(floats first, floats second) { return (words)_mm512_cvtne2ps_pbh(second, first); }

INLINE words paired(floats first, floats second) {
    words order;
    EACH(lane, LANES) order[lane] = lane | (LANES + lane) << 16;
    return (words)_mm512_permutexvar_epi16((__m512i)order, (__m512i)in_order(first, second));
}

INLINE void store(void *to, words value) { memcpy(to, &value, sizeof value); }

INLINE void pair_rows(uint32_t *restrict to, const bf16 *first, const bf16 *second) {
    for (int d = 0; d < HEAD; d++) to[d] = first[d] | (uint32_t)second[d] << 16;
}

/* Copy one head's keys or values, as they are or with two tokens as a pair. The padding repeats the last. */
static void gather(uint32_t *to, const bf16 *from, int count, int in_pairs) {
    for (int key = 0; key < count + TILE; key += 2, to += HEAD) {
        const bf16 *both[2];
        EACH(i, 2) both[i] = from + (int64_t)(key + i < count ? key + i : count - 1) * KV_HEADS * HEAD;
        if (in_pairs) pair_rows(to, both[0], both[1]);
        else EACH(i, 2) memcpy(to + i * WORDS, both[i], sizeof(bf16) * HEAD);
    }
}

static void into_lanes(uint32_t *to, const bf16 *from, const Panel *panel) {
    for (int row = 0; row < PANEL; row++)
        for (int w = 0; w < WORDS; w++) memcpy(to + w * PANEL + row, from + panel->at[row] * HEAD + 2 * w, 4);
}

/* The scaled scores of a tile of keys. A key after the row's own gets minus infinity. */
INLINE void score(floats scores[TILE][2], const uint32_t *queries, const uint32_t *keys, int key, const Panel *panel) {
    multiply(scores, queries, PANEL, keys + key * WORDS, WORDS, 1, WORDS);
    EACH(c, TILE) EACH(v, 2) {
        floats scaled = scores[c][v] * (1 / __builtin_sqrtf(HEAD));
        scores[c][v] = choose(key + c > panel->last_key[v], (floats){0} - __builtin_inff(), scaled);
    }
}

/* The exponential, and 0 for what is too small to count. That also keeps slow subnormal numbers out. */
INLINE floats weigh(floats x) { return choose(x < -60.0f, (floats){0}, exponential(x)); }

/* Each row of `out` becomes its factor times its weighted sum of the keys or values in `pairs`. */
static void mix(bf16 *out, const uint32_t *weights, const uint32_t *pairs, const float *factors, const Panel *panel) {
    for (int first = 0; first < panel->rows; first += TILE)
        for (int d = 0; d < HEAD; d += PANEL) {
            floats sums[TILE][2];
            multiply(sums, pairs + d, HEAD, weights + first, 1, PANEL, panel->keys / 2);
            EACH(c, TILE) if (first + c < panel->rows) {
                float factor = factors[first + c];
                store(out + panel->at[first + c] * HEAD + d, in_order(sums[c][0] * factor, sums[c][1] * factor));
            }
        }
}

/* Each key's row of `grads` gains its weighted sum of the panel's rows of `from`. */
static void spread(float *grads, int count, const uint32_t *weights, const bf16 *from, const Panel *panel) {
    uint32_t pairs[LANES * HEAD];
    for (int w = 0; w < LANES; w++)
        pair_rows(pairs + w * HEAD, from + panel->at[2 * w] * HEAD, from + panel->at[2 * w + 1] * HEAD);
    for (int key = 0; key < panel->keys; key += TILE)
        for (int d = 0; d < HEAD; d += PANEL) {
            floats sums[TILE][2];
            multiply(sums, pairs + d, HEAD, weights + key * LANES, LANES, 1, LANES);
            EACH(c, TILE) EACH(v, 2) {
                float *to = grads + (int64_t)(key + c) * HEAD + d + v * LANES;
                if (key + c < count) _mm512_storeu_ps(to, _mm512_loadu_ps(to) + sums[c][v]);
            }
        }
}

static void forward(const Job *job, const Panel *panel, const uint32_t *keys, const uint32_t *value_pairs, uint32_t *room) {
    uint32_t queries[WORDS * PANEL], *weights = room + job->padded_keys * PANEL;
    floats (*scores)[2] = (floats (*)[2])room, tops[2], totals[2] = {0};
    into_lanes(queries, job->queries, panel);
    EACH(v, 2) tops[v] = (floats){0} - __builtin_inff();
    for (int key = 0; key < panel->keys; key += TILE) {
        floats tile[TILE][2];
        score(tile, queries, keys, key, panel);
        EACH(c, TILE) EACH(v, 2) tops[v] = _mm512_max_ps(tops[v], scores[key + c][v] = tile[c][v]);
    }
    for (int key = 0; key < panel->keys; key += 2) EACH(v, 2) {
        floats first = weigh(scores[key][v] - tops[v]), second = weigh(scores[key + 1][v] - tops[v]);
        totals[v] += first + second;
        store(weights + key / 2 * PANEL + v * LANES, paired(first, second));
    }
    float factors[PANEL];
    for (int row = 0; row < PANEL; row++) {
        float total = ((float *)totals)[row];
        factors[row] = 1 / total;
        job->log_sums[panel->at[row]] = ((float *)tops)[row] + __builtin_logf(total);
    }
    mix(job->mixed, weights, value_pairs, factors, panel);
}

static void backward(
    const Job *job, const Panel *panel, const uint32_t *keys, const uint32_t *key_pairs, const uint32_t *values,
    uint32_t *room, float *keys_grad, float *values_grad, int count
) {
    uint32_t queries[WORDS * PANEL], upstream[WORDS * PANEL], mixed[WORDS * PANEL];
    uint32_t *weights = room, *grads = weights + job->padded_keys * LANES, *grad_pairs = grads + job->padded_keys * LANES;
    into_lanes(queries, job->queries, panel), into_lanes(upstream, job->mixed_grad, panel), into_lanes(mixed, job->mixed, panel);
    /* A score's gradient is its weight times how far its weight's gradient lies above their weighted mean. */
    floats log_sums[2], means[2] = {0};
    for (int w = 0; w < 2 * WORDS; w++) {
        __m512bh left = (__m512bh)load_words(upstream + w * LANES), right = (__m512bh)load_words(mixed + w * LANES);
        means[w % 2] = _mm512_dpbf16_ps(means[w % 2], left, right);
    }
    for (int row = 0; row < PANEL; row++) /* a spare lane gets no weight, or its row would count twice */
        ((float *)log_sums)[row] = row < panel->rows ? job->log_sums[panel->at[row]] : __builtin_inff();
    for (int key = 0; key < panel->keys; key += TILE) {
        floats weight[TILE][2], grad[TILE][2];
        score(weight, queries, keys, key, panel);
        EACH(c, TILE) EACH(v, 2) weight[c][v] = weigh(weight[c][v] - log_sums[v]);
        multiply(grad, upstream, PANEL, values + key * WORDS, WORDS, 1, WORDS);
        EACH(c, TILE) {
            EACH(v, 2) grad[c][v] = (grad[c][v] - means[v]) * weight[c][v] * (1 / __builtin_sqrtf(HEAD));
            store(weights + (key + c) * LANES, in_order(weight[c][0], weight[c][1]));
            store(grads + (key + c) * LANES, in_order(grad[c][0], grad[c][1]));
            EACH(v, 2 * (c % 2)) store(grad_pairs + (key + c) / 2 * PANEL + v * LANES, paired(grad[c - 1][v], grad[c][v]));
        }
    }
    float ones[PANEL];
    for (int row = 0; row < PANEL; row++) ones[row] = 1;
    mix(job->queries_grad, grad_pairs, key_pairs, ones, panel);
    spread(keys_grad, count, grads, job->queries, panel);
    spread(values_grad, count, weights, job->mixed_grad, panel);
}

extern int omp_get_thread_num(void);

/* Runs the forward pass, or with `mixed_grad` the backward pass. A branch's panels are dealt into `shares`. */
void attend(const Job *job) {
    const int64_t size = job->padded_keys * WORDS, all_keys = job->key_starts[job->branches];
#pragma omp parallel for schedule(dynamic) num_threads(job->threads)
    for (int64_t task = 0; task < job->branches * KV_HEADS * job->shares; task++) {
        int64_t share = task % job->shares, kv_head = task / job->shares % KV_HEADS, branch = task / job->shares / KV_HEADS;
        int64_t first_query = job->query_starts[branch], first_key = job->key_starts[branch];
        int tokens = job->query_starts[branch + 1] - first_query, count = job->key_starts[branch + 1] - first_key;
        uint32_t *keys = job->scratch + omp_get_thread_num() * (3 * WORDS + 3 * LANES) * job->padded_keys;
        uint32_t *values = keys + size, *key_pairs = values + size, *room = key_pairs + size;
        int64_t from = (first_key * KV_HEADS + kv_head) * HEAD;
        gather(keys, job->keys + from, count, 0);
        gather(values, job->values + from, count, !job->mixed_grad);
        if (job->mixed_grad) gather(key_pairs, job->keys + from, count, 1);
        for (int first = share * PANEL; first < tokens * GROUP; first += job->shares * PANEL) {
            Panel panel = {.rows = tokens * GROUP - first < PANEL ? tokens * GROUP - first : PANEL};
            for (int lane = 0; lane < PANEL; lane++) {
                int row = first + (lane < panel.rows ? lane : panel.rows - 1);
                panel.at[lane] = ((first_query + row / GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP;
                ((int32_t *)panel.last_key)[lane] = count - tokens + row / GROUP;
            }
            panel.keys = (panel.last_key[1][LANES - 1] + TILE) / TILE * TILE;
            if (!job->mixed_grad) {
                forward(job, &panel, keys, values, room);
                continue;
            }
            float *keys_grad = job->context_grads + ((2 * share * KV_HEADS + kv_head) * all_keys + first_key) * HEAD;
            backward(job, &panel, keys, key_pairs, values, room, keys_grad, keys_grad + KV_HEADS * all_keys * HEAD, count);
        }
    }
}
