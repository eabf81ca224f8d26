/* Finds the best admitted row: an interpreter over columns of doubles (NaN is null), then the networks.
 *
 * Each sum has a vector lane to itself and nothing is fused or reordered, so every instruction set gives the
 * bits that bulk.py gives. lowering.py writes the instructions, and mirrors the structures.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#ifndef WIDEST_VECTOR /* in bytes; lower it to keep off AVX-512 (32) or AVX2 (16) */
#define WIDEST_VECTOR 64
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)

enum { BLOCK = 64, TILE = 64, ALIGNMENT = 64, NONE_ADMITTED = -1, NO_MEMORY = -2 };

enum {
    INPUT = 1, SPREAD, ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIV, CEIL_DIV, REMAINDER, MIN, MAX, ABS, RSQRT,
    NEXT_POW2, OWN_LOG2, LOG2, POW, LESS, LESS_EQUAL, EQUAL, AND, OR, SELECT, DEFAULT, PRESENT
};

typedef struct { int32_t opcode, per_row, result, a, b, c; } Instruction;
typedef struct { const double *data; int64_t per_row; } Stored;
typedef struct { float low, high, mean, scale; } Scaling;

/* Outputs are padded to whole tiles, but for a last layer's one. A tile has its biases, then each input's weights. */
typedef struct { const float *parameters; int64_t inputs, outputs, last; } Layer;

typedef struct {
    const Instruction *instructions;
    const Stored *stored;
    const int32_t *features;
    const Scaling *scalings;
    const Layer *layers; /* of all networks in turn; with none, the only feature is the score */
    int64_t rows, slots, length, admit_length, admit, feature_count, layer_count, network_count, widest_layer;
    int64_t shared; /* how many of the first features are the same in every row */
} Program;

typedef void Networks(const Program *, const float *inputs, const int64_t *rows, int64_t count, float *scratch,
                      float *scores);

static const uint64_t MANTISSA = 0x000fffffffffffff, ONE = 0x3ff0000000000000, ROOT_HALF = 0x3fe6a09e667f3bcd;

INLINE uint64_t to_bits(double x) { uint64_t bits; memcpy(&bits, &x, sizeof x); return bits; }
INLINE double from_bits(uint64_t bits) { double x; memcpy(&x, &bits, sizeof x); return x; }
INLINE double null_if_infinite(double x) { return x + (x - x); }
INLINE double unless_null(double a, double b, double x) { return __builtin_isunordered(a, b) ? NAN : x; }

/* Step for step the same as `log2` in folding.py. */
INLINE double own_log2(double x) {
    const double c = 2.8853900817779268;
    uint64_t bits = to_bits(x * (x < 0x1p-1000 ? 0x1p54 : 1.0)) + (ONE - ROOT_HALF);
    double exponent = from_bits(to_bits(0x1p52) | bits >> 52) - 0x1p52 - (x < 0x1p-1000 ? 1077.0 : 1023.0);
    double mantissa = from_bits((bits & MANTISSA) + ROOT_HALF);
    double s = (mantissa - 1) / (mantissa + 1), z = s * s;
    double series = (((((c / 13 * z + c / 11) * z + c / 9) * z + c / 7) * z + c / 5) * z + c / 3) * z + c;
    return s * series + exponent + (x > 0 ? 0.0 : NAN);
}

INLINE double next_pow2(double x) {
    return null_if_infinite(from_bits((to_bits(x > 1 ? x : 1.0) + MANTISSA) & ~MANTISSA)) + (x - x);
}

/* fmod is slow. For whole numbers below 2**53, which sizes are, one division gives the same result. */
INLINE void remainders(double *restrict out, const double *a, const double *b, int64_t count) {
    uint64_t awkward = 0;
    _Pragma("omp simd reduction(|:awkward)") for (int64_t i = 0; i < count; i++) {
        double x = a[i], y = b[i], fraction = fabs(x - trunc(x)) + fabs(y - trunc(y));
        out[i] = x - trunc(x / y) * y;
        awkward |= to_bits(fraction > 0 ? 1.0 : 0.0) | to_bits(fabs(x) >= 0x1p53 ? 1.0 : 0.0);
    }
    if (awkward)
        for (int64_t i = 0; i < count; i++) out[i] = fmod(a[i], b[i]);
}

INLINE const double *operand(const Program *p, const double *slots, int64_t start, int64_t index) {
    if (index >= 0) return slots + index * BLOCK;
    return p->stored[~index].data + p->stored[~index].per_row * start;
}

/* `count` is a constant, 1 or a whole block, so that the loops unroll. Only the first `rows` are of use. */
INLINE void execute(const Program *p, const Instruction *op, const char *problem, double *slots, int64_t start,
                    int64_t rows, const int64_t count) {
    double *restrict out = slots + op->result * BLOCK;
    if (op->opcode == INPUT) {
        memcpy(out, problem + op->a * sizeof *out, sizeof *out);
        return;
    }
    const double *a = operand(p, slots, start, op->a), *b = operand(p, slots, start, op->b),
                 *c = operand(p, slots, start, op->c);
#define CASE(opcode, value) case opcode: EACH(i, count) { double x = a[i], y = b[i]; (void)y; out[i] = value; } break
    switch (op->opcode) {
    case SPREAD: { double x = *a; EACH(i, BLOCK) out[i] = x; } break;
    CASE(ADD, null_if_infinite(x + y));
    CASE(SUBTRACT, null_if_infinite(x - y));
    CASE(MULTIPLY, null_if_infinite(x * y));
    CASE(DIVIDE, null_if_infinite(x / y));
    CASE(FLOOR_DIV, null_if_infinite(floor(x / y)));
    CASE(CEIL_DIV, null_if_infinite(ceil(x / y)));
    case REMAINDER: remainders(out, a, b, count); break;
    CASE(MIN, unless_null(x, y, x < y ? x : y));
    CASE(MAX, unless_null(x, y, x > y ? x : y));
    CASE(ABS, fabs(x));
    CASE(RSQRT, null_if_infinite(1 / sqrt(x)));
    CASE(NEXT_POW2, next_pow2(x));
    CASE(OWN_LOG2, own_log2(x));
    case LOG2: for (int64_t i = 0; i < count; i++) out[i] = i < rows ? null_if_infinite(log2(a[i])) : 0; break;
    case POW:
        for (int64_t i = 0; i < count; i++)
            out[i] = i < rows ? unless_null(a[i], b[i], null_if_infinite(pow(a[i], b[i]))) : 0;
        break;
    CASE(LESS, unless_null(x, y, x < y ? 1.0 : 0.0));
    CASE(LESS_EQUAL, unless_null(x, y, x <= y ? 1.0 : 0.0));
    CASE(EQUAL, unless_null(x, y, x == y ? 1.0 : 0.0));
    CASE(AND, x == 0 || y == 0 ? 0.0 : y + (x - x));
    CASE(OR, fabs(x) > 0 ? x : fabs(y) > 0 ? y : x + y);
    case SELECT: EACH(i, count) { double x = a[i], y = b[i], z = c[i]; out[i] = (x != 0 ? y : z) + (x - x); } break;
    CASE(DEFAULT, x == x ? x : y);
    CASE(PRESENT, x == x ? 1.0 : 0.0);
    }
}

INLINE void standardise(float *restrict out, const double *feature, Scaling s, const int64_t count) {
    EACH(i, count) {
        /* Rounding is monotonic, so clipping after it is the same as clipping before. */
        float x = (float)feature[i], above = x < s.low ? s.low : x, within = above > s.high ? s.high : above;
        float input = (within - s.mean) * s.scale;
        out[i] = x == x ? input : 0.0f;
    }
}

#define WHOLE_TILE _Pragma("GCC unroll 16") for (int v = 0; v < VECTORS; v++)

/* Does `add` for each input `x` of row `r` in order, but for the shared features and a ReLU's many zeros. */
#define FOR_INPUTS(add)                                                                                      \
    for (int64_t i = p->shared; first && i < layer.inputs; i++) {                                            \
        const float x = inputs[i * BLOCK + rows[r]];                                                         \
        add;                                                                                                 \
    }                                                                                                        \
    for (int64_t part = 0, at = from + r * tiles; !first && part * TILE < layer.inputs; part++)              \
        for (uint64_t left = masks[at + part]; left; left &= left - 1) {                                     \
            const int64_t i = part * TILE + __builtin_ctzll(left);                                           \
            const float x = scratch[at * TILE + i];                                                          \
            add;                                                                                             \
        }

/* Takes the rows through one layer after another, with a tile of one row's sums held in registers. */
#define DEFINE_NETWORKS(name, target, bytes, nonzero)                                                        \
    target static void name(const Program *p, const float *inputs, const int64_t *rows, int64_t count,       \
                            float *scratch, float *scores) {                                                 \
        typedef float Vector __attribute__((vector_size(bytes), may_alias));                                 \
        typedef int32_t Mask __attribute__((vector_size(bytes)));                                            \
        enum { LANES = bytes / sizeof(float), VECTORS = TILE / LANES };                                      \
        const int64_t tiles = p->widest_layer / TILE;                                                        \
        uint64_t *masks = (uint64_t *)(scratch + 2 * BLOCK * p->widest_layer);                               \
        for (int64_t r = 0; r < count; r++) scores[r] = 0;                                                   \
        for (int64_t l = 0; l < p->layer_count; l++) {                                                       \
            const Layer layer = p->layers[l];                                                                \
            const int first = !l || p->layers[l - 1].last;                                                   \
            const int64_t from = l % 2 * BLOCK * tiles, to = BLOCK * tiles - from;                           \
            for (int64_t r = 0; layer.last && r < count; r++) {                                              \
                float sum = layer.parameters[0];                                                             \
                for (int64_t i = 0; first && i < p->shared; i++)                                             \
                    sum += inputs[i * BLOCK] * layer.parameters[1 + i];                                      \
                FOR_INPUTS(sum += x * layer.parameters[1 + i]);                                              \
                scores[r] += sum;                                                                            \
            }                                                                                                \
            for (int64_t tile = 0; !layer.last && tile < layer.outputs / TILE; tile++) {                     \
                const Vector *w = (const Vector *)layer.parameters + tile * (1 + layer.inputs) * VECTORS;    \
                Vector start[VECTORS], sum[VECTORS];                                                         \
                WHOLE_TILE start[v] = w[v];                                                                  \
                w += VECTORS;                                                                                \
                for (int64_t i = 0; first && i < p->shared; i++)                                             \
                    WHOLE_TILE start[v] += inputs[i * BLOCK] * w[i * VECTORS + v];                           \
                for (int64_t r = 0; r < count; r++) {                                                        \
                    WHOLE_TILE sum[v] = start[v];                                                            \
                    FOR_INPUTS(WHOLE_TILE sum[v] += x * w[i * VECTORS + v]);                                 \
                    Vector *out = (Vector *)scratch + (to + r * tiles + tile) * VECTORS;                     \
                    uint64_t mask = 0;                                                                       \
                    WHOLE_TILE {                                                                             \
                        out[v] = (Vector)((Mask)sum[v] & ~(Mask)(sum[v] < (Vector){0}));                     \
                        mask |= (uint64_t)nonzero(out[v]) << v * LANES;                                      \
                    }                                                                                        \
                    masks[to + r * tiles + tile] = mask;                                                     \
                }                                                                                            \
            }                                                                                                \
        }                                                                                                    \
        for (int64_t r = 0; r < count; r++) scores[r] /= (float)p->network_count;                            \
    }

INLINE int64_t search(const Program *p, const char *problem, double *slots, double *all, Networks *networks) {
    float *inputs = (float *)(slots + p->slots * BLOCK), *scores = inputs + p->feature_count * BLOCK;
    int64_t best = NONE_ADMITTED;
    double best_score = NAN;
    for (int64_t start = 0; start < p->rows; start += BLOCK) {
        const int64_t rows = p->rows - start < BLOCK ? p->rows - start : BLOCK;
        int64_t admitted[BLOCK], count = 0;
        for (int64_t at = 0;; at++) {
            if (at == p->admit_length) {
                const double *admit = operand(p, slots, start, p->admit);
                for (int64_t i = 0; i < rows; i++) {
                    admitted[count] = i;
                    count += admit[i] == 1;
                }
                if (!count) break;
            }
            if (at == p->length) break;
            if (p->instructions[at].per_row) execute(p, p->instructions + at, problem, slots, start, rows, BLOCK);
            else execute(p, p->instructions + at, problem, slots, start, 1, 1);
        }
        if (!count) continue;

        const double *direct = p->layer_count ? NULL : operand(p, slots, start, p->features[0]);
        if (!direct) {
            for (int64_t f = 0; f < p->feature_count; f++) {
                const double *feature = operand(p, slots, start, p->features[f]);
                if (f < p->shared) standardise(inputs + f * BLOCK, feature, p->scalings[f], 1);
                else standardise(inputs + f * BLOCK, feature, p->scalings[f], BLOCK);
            }
            networks(p, inputs, admitted, count, scores + BLOCK, scores);
        }
        for (int64_t i = 0; i < count; i++) {
            const double score = direct ? direct[admitted[i]] : scores[i];
            if (all) all[start + admitted[i]] = score;
            if (best < 0 || score > best_score || (isnan(best_score) && !isnan(score))) {
                best = start + admitted[i];
                best_score = score;
            }
        }
    }
    return best;
}

#define DEFINE_SEARCH(name, target, bytes, nonzero)                                                          \
    DEFINE_NETWORKS(name##_networks, target, bytes, nonzero)                                                 \
    target static int64_t name(const Program *p, const char *problem, double *slots, double *all) {          \
        return search(p, problem, slots, all, name##_networks);                                              \
    }

/* Each gives a bit for every lane that is not zero. */
#define NONZERO_16(x) ((x[0] != 0) | (x[1] != 0) << 1 | (x[2] != 0) << 2 | (x[3] != 0) << 3)
#define NONZERO_32(x) _mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_setzero_ps(), _CMP_NEQ_UQ))
#define NONZERO_64(x) _mm512_cmp_ps_mask(x, _mm512_setzero_ps(), _CMP_NEQ_UQ)

DEFINE_SEARCH(search_baseline, , 16, NONZERO_16)
#ifdef __x86_64__
DEFINE_SEARCH(search_avx2, __attribute__((target("avx2"))), 32, NONZERO_32)
DEFINE_SEARCH(search_avx512, __attribute__((target("avx512f,avx512vl,avx512dq,avx512bw"))), 64, NONZERO_64)
#endif

/* `problem` holds packed doubles. Each admitted row's score goes to its place in `all`, unless that is null. */
int64_t best_row(const Program *p, const char *problem, double *all) {
    int64_t (*run)(const Program *, const char *, double *, double *) = search_baseline;
#ifdef __x86_64__
    if (WIDEST_VECTOR >= 32 && __builtin_cpu_supports("avx2")) run = search_avx2;
    if (WIDEST_VECTOR >= 64 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw"))
        run = search_avx512;
#endif
    /* Scratch belongs to the call, so threads share nothing that is written. */
    char *scratch = malloc(p->slots * BLOCK * sizeof(double) + (p->feature_count + 1) * BLOCK * sizeof(float) +
                           2 * BLOCK * (p->widest_layer * sizeof(float) + p->widest_layer / TILE * sizeof(uint64_t)) +
                           ALIGNMENT);
    if (!scratch) return NO_MEMORY;
    int64_t best = run(p, problem, (double *)(scratch + -(uintptr_t)scratch % ALIGNMENT), all);
    free(scratch);
    return best;
}
