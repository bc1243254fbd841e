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

enum { TURNOUT_INTERFACE_VERSION = 8 };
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

/* The signature of torch_parallel_for. The range at `begin` must not have to wait for the others. */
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

/* A LoRA adapter, which adds scale * B * A to each expert's matrix. A rank of 0 means that there is none. */
typedef struct {
    int64_t rank;
    double scale;
    const float* a; /* [experts, rank, inputs], contiguous */
    const float* b; /* [experts, outputs, rank], with these strides */
    int64_t b_expert_stride, b_output_stride, b_rank_stride;
} TurnoutLowRank;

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
    TurnoutLowRank lora_in, lora_out; /* lora_in covers all `width` rows */
} TurnoutCall;

/* Each is shaped like the input it is named after. Those left null are not computed. */
typedef struct {
    void* x;
    float* gates;
    void *w_in, *w_out, *b_in, *b_out;
    /* Of the adapters' A, and of B as [experts, rank, outputs]. Each adapter has both, or neither. */
    float *lora_in_a, *lora_in_b, *lora_out_a, *lora_out_b;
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

/* The same with `x`, `bias` and `y` in float32, whatever the `dtype` of the weights. */
TURNOUT_API int turnout_linear_float32(const TurnoutLinear* call, float* y);

/* Writes [groups, outputs, inputs]. It reads neither the weights nor the bias. */
TURNOUT_API int turnout_linear_gradient(const TurnoutLinear* call, const void* grad_y, void* grad_weights);

/* Writes [rows, columns] of quantised weights, of which it reads the first matrix. */
TURNOUT_API int turnout_dequantize(const TurnoutWeights* weights, int64_t rows, int64_t columns, float* out);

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

/* Whole blocks and layers, for inference. A model is described once, by pointers to its own weights.
 * Activations are float32 throughout. A part whose data is null, or whose count is 0, is absent. */

typedef struct {
    const void* data; /* contiguous */
    int64_t dtype;
} TurnoutVector;

typedef struct {
    TurnoutVector weight;
    double epsilon;
} TurnoutNorm; /* RMSNorm */

typedef struct {
    TurnoutWeights weights; /* [outputs, inputs] for each expert, or [inputs, outputs] if transposed */
    int64_t dtype;          /* of unquantised weights. The processor may round the inputs to it. */
    int64_t transposed;
    TurnoutLowRank lora; /* its outputs are never permuted */
} TurnoutMatrix;

typedef struct {
    TurnoutMatrix matrix;
    TurnoutVector bias;
    const int64_t* order; /* [outputs]: the matrix's row for each output, if they are stored permuted */
} TurnoutProjection;

typedef struct {
    int64_t count, d_hidden, activation;
    int64_t interleaved; /* whether gate and up alternate in b_in, and in a w_in that has both */
    /* A limit above 0 gives gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1), where the gate g is at
     * most the limit, and so is the magnitude of the up value u. */
    double alpha, limit;
    TurnoutMatrix w_in, w_up, w_out; /* as in TurnoutCall */
    TurnoutVector b_in, b_out;
} TurnoutExperts;

/* Scores are the softmax or the sigmoid of the logits. Experts are ranked by score plus selection bias,
 * within the `top_groups` groups whose `group_top_k` (1 or 2) best have the largest sum. Gates are their
 * scores, perhaps renormalised to sum to 1, times `scale`. */
typedef struct {
    int64_t top_k, sigmoid, renormalize, groups, top_groups, group_top_k;
    double scale;
    TurnoutProjection projection;
    TurnoutVector selection_bias;
} TurnoutRouter;

/* A dense FFN is a shared expert alone. */
typedef struct {
    TurnoutRouter router;
    TurnoutExperts routed, shared; /* there is at most one shared expert */
    TurnoutProjection shared_gate; /* one output, whose sigmoid weighs the shared expert */
} TurnoutFeedForward;

/* Where a call's tokens go. Each may be null. */
typedef struct {
    const int64_t* dictated; /* [tokens, top_k]: the experts to take, or -1 for none */
    float* logits;           /* written: [tokens, experts] */
    int64_t* experts;        /* written: [tokens, top_k] */
    float* gates;            /* written: [tokens, top_k] */
} TurnoutRoutes;

typedef struct {
    int64_t tokens, d_model, threads;
    TurnoutParallelFor parallel_for;
    const TurnoutFeedForward* feed_forward;
    const float* x; /* [tokens, d_model] */
    float* y;       /* written: [tokens, d_model] */
    TurnoutRoutes routes;
} TurnoutBlock;

TURNOUT_API int turnout_block(const TurnoutBlock* call);

typedef struct {
    int64_t heads, kv_heads, d_head;
    int64_t window;          /* the keys that a query sees, its own included, or 0 for all */
    int64_t norms_each_head; /* whether QK-norm takes each head alone, or all of a token's together */
    double scale;            /* of the scores */
    double clip;             /* if above 0, the largest magnitude of queries, keys and values */
    TurnoutProjection query, key, value, output;
    TurnoutNorm query_norm, key_norm;
    TurnoutVector sinks; /* [heads]: a logit that joins each softmax */
} TurnoutAttention;

typedef struct {
    TurnoutNorm attention_norm, feed_forward_norm;
    TurnoutAttention attention;
    TurnoutFeedForward feed_forward;
    double residual_scale; /* of what the two add to the hidden state */
} TurnoutLayer;

/* A KV cache: [sequences, kv_heads, capacity, d_head] twice, with strides in elements. */
typedef struct {
    void *keys, *values;
    int64_t dtype, sequence_stride, head_stride, position_stride;
    int64_t first, capacity; /* the position of the first entry, and the room from there on */
} TurnoutCache;

typedef struct {
    TurnoutCache cache;
    TurnoutRoutes routes;
} TurnoutLayerState;

/* `length` new tokens of each sequence, after `past` earlier ones. */
typedef struct {
    int64_t sequences, length, past, d_model, depth;
    /* RoPE turns feature i with feature i + rotary_pairs. `rotary_rows` is the number of tokens, or
     * `length` if all sequences have the same positions. */
    int64_t rotary_pairs, rotary_rows;
    int64_t threads;
    TurnoutParallelFor parallel_for;
    const TurnoutLayer* layers;      /* [depth] */
    const TurnoutLayerState* states; /* [depth] */
    const TurnoutNorm* final_norm;   /* or null */
    const float *cos, *sin;          /* [rotary_rows, rotary_pairs] */
    const uint8_t* mask;             /* [sequences, past + length], 0 for padding; or null */
    float* hidden;                   /* [sequences, length, d_model]: the embeddings, and then the result */
} TurnoutStep;

/* Runs the layers in one parallel region, and appends to their KV caches. */
TURNOUT_API int turnout_step(const TurnoutStep* step);

/* [sequences, heads, length, width], with contiguous rows. Strides count elements. */
typedef struct {
    void* data;
    int64_t sequence_stride, head_stride, position_stride;
} TurnoutHeads;

/* Attention of whole sequences to themselves, as in training. */
typedef struct {
    int64_t sequences, heads, kv_heads, length, d_key, d_value, dtype, threads;
    TurnoutParallelFor parallel_for;
    double scale;
    TurnoutHeads queries, keys, values;
    const float* sinks; /* [heads], or null */
    const int8_t*
        mask; /* [length, length] for each sequence, non-zero where a query sees a key; or null for causal */
    int64_t mask_stride;
} TurnoutSelfAttention;

/* Those of the keys and values are float32, and have one share for each query head. */
typedef struct {
    TurnoutHeads queries, keys, values;
    float* sinks; /* [sequences, heads], or null */
} TurnoutHeadGradients;

/* With null `gradients` it writes `out`. Otherwise `out` is the output's gradient, and is read. */
TURNOUT_API int turnout_self_attention(const TurnoutSelfAttention* call, const TurnoutHeads* out,
                                       const TurnoutHeadGradients* gradients);

/* RMSNorm. All arrays are contiguous, and those typed void hold `dtype`. */
typedef struct {
    int64_t rows, width, rows_in_a_sum, dtype, threads;
    TurnoutParallelFor parallel_for;
    double epsilon;
    const void *x, *weight;
    const void* grad_y; /* null in the forward pass */
    void* out;          /* y, or with `grad_y` the gradient of x */
    float* weight_sums; /* null, or zeros that gain the weight's gradient over each `rows_in_a_sum` rows */
} TurnoutRmsNorm;

TURNOUT_API int turnout_rms_norm(const TurnoutRmsNorm* call);

/* RoPE, which turns feature i of each head with feature i + width / 2. Strides count elements. */
typedef struct {
    int64_t rows, length, heads, width, backward, dtype, threads;
    TurnoutParallelFor parallel_for;
    double epsilon;         /* if above 0, each head is first divided by its RMS */
    const float *cos, *sin; /* [length, width / 2]. Row r has the position r % length. */
    const void* x;          /* [rows, heads * width] */
    int64_t x_stride;
    void* out; /* y. With `backward` it holds the gradient of y, and gets that of x. */
    int64_t out_stride;
} TurnoutRotation;

TURNOUT_API int turnout_rotate(const TurnoutRotation* call);

/* A causal depthwise convolution. All arrays are contiguous, and those typed void hold `dtype`. */
typedef struct {
    int64_t sequences, length, width, taps, dtype, threads;
    TurnoutParallelFor parallel_for;
    const void* x;        /* [sequences, length, width] */
    const float* weights; /* [taps, width], the token's own first */
    const void* grad_y;   /* null in the forward pass */
    void* out;            /* y, or with `grad_y` the gradient of x */
    float* grad_weights;  /* [sequences, taps, width], written with `grad_y` */
} TurnoutConvolution;

TURNOUT_API int turnout_convolve(const TurnoutConvolution* call);

/* A dense layer's LoRA adapter. All arrays are contiguous, and those typed void hold `dtype`. */
typedef struct {
    int64_t rows, inputs, outputs, rank, dtype, threads;
    TurnoutParallelFor parallel_for;
    double scale;
    const void* x;      /* [rows, inputs] */
    const float *a, *b; /* [rank, inputs] and [rank, outputs] */
} TurnoutAdapter;

/* y = base + scale * x * transpose(a) * b */
TURNOUT_API int turnout_adapter(const TurnoutAdapter* call, const void* base, void* y);

/* `grad_x` may be null. */
TURNOUT_API int turnout_adapter_gradients(const TurnoutAdapter* call, const void* grad_y, void* grad_x,
                                          float* grad_a, float* grad_b);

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
