/* The dot products of each row of one matrix with each row of another, on a CPU. matmul.py calls it.
 *
 * One matrix, the `packed` one, is rearranged so that a vector holds one entry of each of many of its rows.
 * The other, the `streamed` one, is read once, as it is stored, and broadcast word by word. A word holds two
 * bf16 values or one fp32 value. Sums are fp32, and no result depends on the other rows.
 *
 * With few inputs, they are packed and the weight is streamed, which a library cannot do without keeping a
 * rearranged copy of it. With MANY_INPUTS it is the other way round.
 *
 * Compiled for that, for BF16_PACKED and BF16_STREAMED, and for whether the packed one is stored TRANSPOSED.
 */
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#include "vectors.h"

#define IN_PAIRS (BF16_PACKED && BF16_STREAMED) /* otherwise a bf16 matrix is widened as it is read */

/* A tile is a PANEL of packed rows by TILE streamed rows. Its sums must fit in the registers. */
enum { PANEL = 2 * LANES, TILE = LANES == 16 ? 12 : 6 };
/* LINE is the words in a cache line, and STEP the words of a packed row that one streamed line meets. */
enum { LINE = 16, WIDENS = BF16_STREAMED && !IN_PAIRS, STEP = LINE << WIDENS };

INLINE floats accumulate(floats sum, words packed, const uint32_t *streamed) {
#if IN_PAIRS
    return add_products(sum, packed, *streamed);
#else
    return sum + (floats)packed * *(const float *)streamed;
#endif
}

/* Meanwhile it fetches `lines` lines from `ahead` for each line of a streamed row that it reads. */
INLINE void multiply_tile(
    floats totals[TILE][2], const int vectors, const uint32_t *panel, const uint32_t *streamed, int64_t width,
    const uint32_t *ahead, int lines
) {
    floats sums[TILE][2] = {0};
    for (int64_t at = 0; at < width; at += LINE) {
        /* A bf16 value is the upper half of its fp32 value. The even ones come first, and then the odd. */
        words wide[TILE][2][LINE / LANES];
        EACH(t, TILE * WIDENS) EACH(v, LINE / LANES) {
            words pairs = load_words(streamed + t * width + at + v * LANES);
            wide[t][0][v] = pairs << 16;
            wide[t][1][v] = pairs & 0xffff0000;
        }
        _Pragma("GCC unroll 1") for (int i = 0; i < STEP; i++, panel += vectors * LANES) {
            if (i < lines) __builtin_prefetch(ahead + at * lines + i * LINE, 0, 2);
            words packed[2];
            EACH(v, vectors) packed[v] = load_words(panel + v * LANES);
            EACH(t, TILE) EACH(v, vectors) {
                const uint32_t *row = WIDENS ? (const uint32_t *)wide[t] : streamed + t * width + at;
                sums[t][v] = accumulate(sums[t][v], packed[v], row + i);
            }
        }
    }
    EACH(t, TILE) EACH(v, vectors) totals[t][v] = sums[t][v];
}

/* The word at `place` of a packed row, as it has to lie in a panel. */
INLINE uint32_t word_of(const void *packed, int64_t stride, int64_t row, int64_t place) {
    const uint16_t *halves = packed;
    if (TRANSPOSED && IN_PAIRS)
        return halves[2 * place * stride + row] | (uint32_t)halves[(2 * place + 1) * stride + row] << 16;
    if (IN_PAIRS) return ((const uint32_t *)packed)[row * (stride / 2) + place];
    int64_t index = TRANSPOSED ? place * stride + row : row * stride + place;
    return BF16_PACKED ? (uint32_t)halves[index] << 16 : ((const uint32_t *)packed)[index];
}

/* Pack STEP words of so many rows. Lanes that lie past the last row repeat it. */
INLINE void pack(uint32_t *restrict to, const void *packed, int64_t stride, int64_t first, int rows, int64_t at) {
    int lanes = rows > LANES ? PANEL : LANES;
    if (TRANSPOSED)
        for (int i = 0; i < STEP; i++)
            for (int row = 0; row < PANEL; row++) to[i * PANEL + row] = word_of(packed, stride, first + row, at + i);
    else
        for (int row = 0; row < lanes; row++)
            for (int i = 0; i < STEP; i++) {
                int64_t place = at + (i % LINE << WIDENS) + i / LINE;
                to[i * lanes + row] = word_of(packed, stride, first + (row < rows ? row : rows - 1), place);
            }
}

/* With many inputs, a panel's results lie side by side, in the inputs' dtype, and may add to what is there. */
INLINE void store_panel(void *out, int64_t at, floats totals[2], int adds) {
#if IN_PAIRS
    uint16_t *to = (uint16_t *)out + at;
    EACH(v, 2 * adds) totals[v] += (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)(to + v * LANES))) << 16);
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(totals[1], totals[0]));
#else
    uint32_t *to = (uint32_t *)out + at;
    EACH(v, 2 * adds) totals[v] += (floats)load_words(to + v * LANES);
    memcpy(to, totals, 2 * sizeof(floats));
#endif
}

/* A streamed row has `width` words, a multiple of LINE, and there are at least TILE of them. With MANY_INPUTS
 * the packed rows are a multiple of PANEL. `panels` is room for them, rounded up to a multiple of LANES.
 * `out` has a row for each input, and with few inputs it is fp32.
 */
void multiply(
    const void *packed, const uint32_t *streamed, void *out, uint32_t *panels, int64_t packed_rows,
    int64_t packed_stride, int64_t streamed_rows, int64_t width, int64_t out_stride, int adds, int threads
) {
    int64_t depth = width << WIDENS, panel_count = (packed_rows + PANEL - 1) / PANEL;
    int lines = (TILE + panel_count - 1) / panel_count; /* the panels share the fetching of the next tile */
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (int64_t at = 0; at < depth; at += STEP)
            for (int64_t first = 0; first < packed_rows; first += PANEL) {
                int rows = packed_rows - first < PANEL ? packed_rows - first : PANEL;
                pack(panels + first * depth + at * (rows > LANES ? PANEL : LANES), packed, packed_stride, first, rows, at);
            }
#pragma omp for schedule(guided, 4) nowait
        for (int64_t next = 0; next < streamed_rows; next += TILE) {
            int64_t start = next + TILE <= streamed_rows ? next : streamed_rows - TILE; /* the last overlaps */
            const uint32_t *own = streamed + start * width, *ahead = own + TILE * width;
            for (int64_t first = 0; first < packed_rows; first += PANEL, ahead += lines * width) {
                floats totals[TILE][2];
                const uint32_t *panel = panels + first * depth;
                EACH(t, TILE * MANY_INPUTS) /* so that the results' places have come by the time they are ready */
                    __builtin_prefetch((char *)out + ((start + t) * out_stride + first) * (IN_PAIRS ? 2 : 4), 1, 2);
                if (packed_rows - first > LANES) multiply_tile(totals, 2, panel, own, width, ahead, lines);
                else multiply_tile(totals, 1, panel, own, width, ahead, lines);
                if (MANY_INPUTS)
                    for (int t = next - start; t < TILE; t++) store_panel(out, (start + t) * out_stride + first, totals[t], adds);
                else
                    for (int row = 0; row < PANEL && first + row < packed_rows; row++)
                        EACH(t, TILE) ((float *)out)[(first + row) * out_stride + start + t] = ((float *)totals[t])[row];
            }
        }
    }
}
