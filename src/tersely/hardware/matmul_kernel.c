/* out = inputs @ weight.T for a few rows of inputs, on a CPU. matmul.py builds and calls it.
 *
 * A library first rearranges the weight, which for a few rows takes longer than the arithmetic, or it keeps
 * a rearranged second copy. This kernel rearranges the inputs instead, so that a vector holds one entry of
 * each of many rows. It then reads the weight once, as it is stored, and broadcasts it word by word.
 *
 * Compiled for BF16_WEIGHT and BF16_INPUTS. A word holds two bf16 values or one fp32 value. Sums are fp32,
 * and a row's result does not depend on the other rows.
 */

/* A tile is a PANEL of rows, which is two vectors, by COLUMNS. Its sums must fit in the registers. */
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#include "vectors.h"

enum { PANEL = 2 * LANES, COLUMNS = LANES == 16 ? 12 : 6 };

/* LINE is the words in a cache line, and STEP the words of an input row that one line of weights meets. */
enum { LINE = 16, WIDENS = BF16_WEIGHT && !BF16_INPUTS, STEP = LINE << WIDENS };

INLINE floats accumulate(floats sum, words inputs, const uint32_t *weight) {
#if BF16_INPUTS
    return add_products(sum, inputs, *weight);
#else
    return sum + (floats)inputs * *(const float *)weight;
#endif
}

/* Meanwhile it fetches `lines` lines from `ahead` for each line of a weight row that it reads. */
INLINE void multiply_tile(
    const int vectors, const uint32_t *panel, const uint32_t *weight, int64_t width,
    const uint32_t *ahead, int lines, floats totals[COLUMNS][2]
) {
    floats sums[COLUMNS][2] = {0};
    for (int64_t at = 0; at < width; at += LINE) {
        /* A bf16 value is the upper half of its fp32 value. The even ones come first, and then the odd. */
        words wide[COLUMNS][2][LINE / LANES];
        EACH(c, COLUMNS * WIDENS) EACH(v, LINE / LANES) {
            words pairs = load_words(weight + c * width + at + v * LANES);
            wide[c][0][v] = pairs << 16;
            wide[c][1][v] = pairs & 0xffff0000;
        }
        _Pragma("GCC unroll 1") for (int i = 0; i < STEP; i++, panel += vectors * LANES) {
            if (i < lines) __builtin_prefetch(ahead + at * lines + i * LINE, 0, 2);
            words inputs[2];
            EACH(v, vectors) inputs[v] = load_words(panel + v * LANES);
            EACH(c, COLUMNS) EACH(v, vectors) {
                const uint32_t *row = WIDENS ? (const uint32_t *)wide[c] : weight + c * width + at;
                sums[c][v] = accumulate(sums[c][v], inputs[v], row + i);
            }
        }
    }
    EACH(c, COLUMNS) EACH(v, vectors) totals[c][v] = sums[c][v];
}

/* `width` counts the words of a weight row, a multiple of LINE, and there are at least COLUMNS `columns`.
 * `panels` is room for the inputs, with their rows rounded up to a multiple of LANES.
 */
void multiply(
    const uint32_t *inputs, const uint32_t *weight, float *out, uint32_t *panels,
    int64_t rows, int64_t columns, int64_t width, int threads
) {
    int64_t depth = width << WIDENS, panel_count = (rows + PANEL - 1) / PANEL;
    int lines = (COLUMNS + panel_count - 1) / panel_count; /* the panels share the fetching of the next tile */
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (int64_t first = 0; first < rows; first += PANEL)
            for (int64_t at = 0; at < depth; at += STEP) {
                int height = rows - first > LANES ? PANEL : LANES;
                uint32_t *to = panels + first * depth + at * height;
                for (int row = 0; row < height; row++) {
                    const uint32_t *from = inputs + (first + row < rows ? first + row : 0) * depth + at;
                    for (int i = 0; i < STEP; i++) to[i * height + row] = from[(i % LINE << WIDENS) + i / LINE];
                }
            }
#pragma omp for schedule(guided, 8) nowait
        for (int64_t next = 0; next < columns; next += COLUMNS) {
            int64_t column = next + COLUMNS <= columns ? next : columns - COLUMNS; /* the last tile overlaps */
            const uint32_t *own = weight + column * width, *ahead = own + COLUMNS * width;
            for (int64_t first = 0; first < rows; first += PANEL, ahead += lines * width) {
                floats totals[COLUMNS][2];
                if (rows - first > LANES) multiply_tile(2, panels + first * depth, own, width, ahead, lines, totals);
                else multiply_tile(1, panels + first * depth, own, width, ahead, lines, totals);
                for (int row = 0; row < PANEL && first + row < rows; row++)
                    EACH(c, COLUMNS) out[(first + row) * columns + column + c] = ((float *)totals[c])[row];
            }
        }
    }
}
