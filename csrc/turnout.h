/* The C interface of the CPU kernel. It needs no torch headers, so one build serves every torch
 * release. Every field is eight bytes wide: Python packs them in this order. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef _WIN32
#define TURNOUT_API __declspec(dllexport)
#else
#define TURNOUT_API __attribute__((visibility("default")))
#endif

enum { TURNOUT_INTERFACE_VERSION = 5 };
enum { TURNOUT_FLOAT32, TURNOUT_BFLOAT16, TURNOUT_FLOAT16 };
enum {
    TURNOUT_SWIGLU,
    TURNOUT_GEGLU,
    TURNOUT_GELU,
    TURNOUT_RELU,
    TURNOUT_RELU2,
    TURNOUT_CAPPED_SWIGLU,
    TURNOUT_ACTIVATION_COUNT
};
enum { TURNOUT_OK, TURNOUT_BAD_EXPERT, TURNOUT_BAD_ARGUMENT, TURNOUT_NO_MEMORY, TURNOUT_NO_THREADS };

/* The signature of torch_parallel_for. */
typedef int32_t (*TurnoutParallelFor)(int64_t begin, int64_t end, int64_t grain,
                                      void (*body)(int64_t, int64_t, void*), void* context);

/* One matrix per expert. Each row is contiguous. Strides count elements, or in a quantised format bytes. */
typedef struct {
    const void* data;
    int64_t expert_stride, row_stride;
    int64_t format; /* from turnout_format_number, or 0 for unquantised weights of the call's dtype */
    int64_t int8_activations; /* whether the tokens may be rounded to int8 for these weights */
    /* Only for "fp8": a scale for each block of a matrix, [experts, row blocks, column blocks]. */
    const float* scales;
    int64_t block_rows, block_columns;
} TurnoutWeights;

/* Below, `width` is 2 * d_hidden for a gated activation and d_hidden otherwise. Arrays are
 * contiguous, and those typed void hold `dtype`. */
typedef struct {
    int64_t tokens, top_k, num_experts, d_model, d_hidden;
    int64_t dtype, activation;
    int64_t threads;
    TurnoutParallelFor parallel_for;
    const void* x;          /* [tokens, d_model] */
    const int64_t* experts; /* [tokens, top_k], -1 for an empty slot */
    const float* gates;     /* [tokens, top_k] */
    TurnoutWeights w_in;    /* [num_experts, width, d_model], or its gate rows alone if w_up has data */
    TurnoutWeights w_up;    /* [num_experts, d_hidden, d_model], where the up rows are a separate tensor */
    TurnoutWeights w_out;   /* [num_experts, d_model, d_hidden] */
    const void* b_in;       /* [num_experts, width], or null */
    const void* b_out;      /* [num_experts, d_model], or null */
    /* [tokens * top_k, width], sorted by expert. Forward writes it unless null; backward reads it. */
    void* preactivations;
} TurnoutCall;

/* Each is shaped like the input it is named after. Those left null are not computed. */
typedef struct {
    void* x;
    float* gates;
    void *w_in, *w_out, *b_in, *b_out;
} TurnoutGradients;

TURNOUT_API int turnout_forward(const TurnoutCall* call, void* y);
/* Quantised weights, and a w_in in two tensors, can have no gradient of their own. */
TURNOUT_API int turnout_backward(const TurnoutCall* call, const void* grad_y,
                                 const TurnoutGradients* gradients);

/* y = x * transpose(weights) + bias, with one matrix for each group of consecutive rows. */
typedef struct {
    int64_t rows, groups, inputs, outputs;
    int64_t dtype, transposed;
    int64_t threads;
    TurnoutParallelFor parallel_for;
    const void* x;          /* [rows, inputs] */
    const int32_t* ends;    /* [groups]: where each ends. Later rows give zeros. Null for one group of all. */
    TurnoutWeights weights; /* [groups, outputs, inputs], or [groups, inputs, outputs] if transposed */
    const void* bias;       /* [groups, outputs], or null */
} TurnoutLinear;

TURNOUT_API int turnout_linear(const TurnoutLinear* call, void* y);

/* Writes [groups, outputs, inputs]. It reads neither the weights nor the bias. */
TURNOUT_API int turnout_linear_gradient(const TurnoutLinear* call, const void* grad_y, void* grad_weights);

/* One pass of a router. Arrays are contiguous. */
typedef struct {
    int64_t tokens, top_k, num_experts;
    int64_t threads;
    TurnoutParallelFor parallel_for;
    const float *logits, *probs; /* [tokens, num_experts] */
    int64_t* experts;            /* [tokens, top_k], -1 for an empty slot */
    const uint8_t* mask;         /* [tokens], 0 for padding; or null */
    const uint8_t* dropped;      /* [tokens, top_k]; or null */
} TurnoutRouting;

/* Writes `experts`, best first, from `logits` alone. */
TURNOUT_API int turnout_choose(const TurnoutRouting* routing);

/* Writes the number of real tokens and their sum of logsumexp(logits)^2, and then `num_experts`
 * each of: counts, kept counts, probability sums, and how often an expert has the largest logit and
 * one of the `top_k` largest. */
TURNOUT_API int turnout_tally(const TurnoutRouting* routing, double* sums);

TURNOUT_API int turnout_interface_version(void);

/* The size in bytes of the struct of this name, or 0 if there is none. */
TURNOUT_API int turnout_size_of(const char* struct_name);

/* The number of a quantised format, such as "int4" or "Q4_K", or -1 if there is none of this name. */
TURNOUT_API int turnout_format_number(const char* name);

/* Whether this processor can run the named variant. Ask the portable variant: the others may
 * not even load. Ask before using "amx", as this also gets Linux's permission for the tiles. */
TURNOUT_API int turnout_can_run(const char* variant);

#ifdef __cplusplus
}
#endif
