// The entry points: check the arguments, pick the element type, and turn failures into statuses.
#include "turnout.h"

#include <stdexcept>
#include <string_view>

#include "dequantize.hpp"
#include "passes.hpp"
#include "routing.hpp"
#include "step.hpp"
#include "training.hpp"
#include "validation.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace turnout {
namespace {

template <class Arguments, class Body>
int status_of(const Arguments& arguments, Body body) {
    if (!is_valid(arguments)) return TURNOUT_BAD_ARGUMENT;
    try {
        body();
        return TURNOUT_OK;
    } catch (const Failure& failure) {
        return failure.status;
    } catch (const std::bad_alloc&) {
        return TURNOUT_NO_MEMORY;
    } catch (const std::length_error&) {
        return TURNOUT_NO_MEMORY;
    }
}

template <class Call, class Body>
int run_and_trim(const Call& call, Body body) {
    const int status = status_of(call, body);
    Workspace::of_this_thread().trim();
    return status;
}

template <class Call, class Pass>
int run(const Call& call, Pass pass) {
    if (!is_dtype(call.dtype)) return TURNOUT_BAD_ARGUMENT;
    return run_and_trim(call, [&] { with_dtype(call.dtype, [&]<class T>(T) { pass(Passes<T>{}); }); });
}

#if defined(__x86_64__)
// Older compilers' __builtin_cpu_supports lacks these names.
bool has_cpuid_bit(unsigned subleaf, int word, int bit) {
    unsigned words[4];
    return __get_cpuid_count(7, subleaf, &words[0], &words[1], &words[2], &words[3]) &&
           (words[word] >> bit & 1);
}

// Linux hands a process the tile registers only once it has asked for them.
bool can_use_amx() {
#if defined(__linux__)
    constexpr int kRequestPermission = 0x1023, kTileData = 18, kAmxBf16Bit = 22, kAmxTileBit = 24;
    return has_cpuid_bit(0, 3, kAmxBf16Bit) && has_cpuid_bit(0, 3, kAmxTileBit) &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}
#endif

}  // namespace
}  // namespace turnout

using namespace turnout;

int turnout_forward(const TurnoutCall* call, void* y) {
    return run(*call, [&](auto passes) { passes.forward(*call, y); });
}

int turnout_backward(const TurnoutCall* call, const void* grad_y, const TurnoutGradients* gradients) {
    if (!call->preactivations && call->tokens * call->top_k > 0) return TURNOUT_BAD_ARGUMENT;
    if (gradients->w_in && (call->w_in.format || call->w_up.data)) return TURNOUT_BAD_ARGUMENT;
    if (gradients->w_out && call->w_out.format) return TURNOUT_BAD_ARGUMENT;
    if (!gradients->lora_in_a != !gradients->lora_in_b || !gradients->lora_out_a != !gradients->lora_out_b)
        return TURNOUT_BAD_ARGUMENT;
    return run(*call, [&](auto passes) { passes.backward(*call, grad_y, *gradients); });
}

int turnout_linear(const TurnoutLinear* call, void* y) {
    return run(*call, [&](auto passes) { passes.linear(*call, y); });
}

int turnout_linear_float32(const TurnoutLinear* call, float* y) {
    return run(*call, [&](auto passes) { passes.linear_float32(*call, y); });
}

int turnout_linear_gradient(const TurnoutLinear* call, const void* grad_y, void* grad_weights) {
    return run(*call, [&](auto passes) { passes.linear_gradient(*call, grad_y, grad_weights); });
}

int turnout_dequantize(const TurnoutWeights* weights, int64_t rows, int64_t columns, float* out) {
    if (!weights->format || rows < 0 || columns <= 0 || !is_valid(*weights, columns))
        return TURNOUT_BAD_ARGUMENT;
    dequantize_rows(Weights::of<float>(*weights, 0, rows, columns), out);
    return TURNOUT_OK;
}

int turnout_choose(const TurnoutRouting* routing) {
    return status_of(*routing, [&] { choose_experts(*routing); });
}

int turnout_tally(const TurnoutRouting* routing, double* sums) {
    return status_of(*routing, [&] { tally(*routing, sums); });
}

int turnout_block(const TurnoutBlock* call) {
    return run_and_trim(*call, [&] { run_block(*call); });
}

int turnout_step(const TurnoutStep* step) {
    return run_and_trim(*step, [&] { run_step(*step); });
}

int turnout_self_attention(const TurnoutSelfAttention* call, const TurnoutHeads* out,
                           const TurnoutHeadGradients* gradients) {
    return run_and_trim(*call, [&] { run_attention(*call, *out, gradients); });
}

int turnout_rms_norm(const TurnoutRmsNorm* call) {
    return run_and_trim(*call, [&] { run_rms_norm(*call); });
}

int turnout_rotate(const TurnoutRotation* call) {
    return run_and_trim(*call, [&] { run_rotation(*call); });
}

int turnout_convolve(const TurnoutConvolution* call) {
    return run_and_trim(*call, [&] { run_convolution(*call); });
}

int turnout_adapter(const TurnoutAdapter* call, const void* base, void* y) {
    return run_and_trim(*call, [&] { adapter_forward(*call, base, y); });
}

int turnout_adapter_gradients(const TurnoutAdapter* call, const void* grad_y, void* grad_x, float* grad_a,
                              float* grad_b) {
    return run_and_trim(*call, [&] { adapter_backward(*call, grad_y, grad_x, grad_a, grad_b); });
}

int turnout_interface_version(void) { return TURNOUT_INTERFACE_VERSION; }

int turnout_size_of(const char* struct_name) {
    const std::string_view name = struct_name;
    if (name == "TurnoutWeights") return sizeof(TurnoutWeights);
    if (name == "TurnoutLowRank") return sizeof(TurnoutLowRank);
    if (name == "TurnoutCall") return sizeof(TurnoutCall);
    if (name == "TurnoutGradients") return sizeof(TurnoutGradients);
    if (name == "TurnoutLinear") return sizeof(TurnoutLinear);
    if (name == "TurnoutRouting") return sizeof(TurnoutRouting);
    if (name == "TurnoutSelfAttention") return sizeof(TurnoutSelfAttention);
    if (name == "TurnoutHeadGradients") return sizeof(TurnoutHeadGradients);
    if (name == "TurnoutRmsNorm") return sizeof(TurnoutRmsNorm);
    if (name == "TurnoutRotation") return sizeof(TurnoutRotation);
    if (name == "TurnoutConvolution") return sizeof(TurnoutConvolution);
    if (name == "TurnoutAdapter") return sizeof(TurnoutAdapter);
    if (name == "TurnoutLayer") return sizeof(TurnoutLayer);
    if (name == "TurnoutLayerState") return sizeof(TurnoutLayerState);
    if (name == "TurnoutBlock") return sizeof(TurnoutBlock);
    if (name == "TurnoutStep") return sizeof(TurnoutStep);
    return 0;
}

int turnout_format_number(const char* name) {
    for (std::size_t i = 0; i < formats().size(); ++i) {
        if (formats()[i].name == name) return i + 1;
    }
    return -1;
}

int turnout_can_run(const char* variant) {
    const std::string_view name = variant;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool avx512_bf16 = avx512_vnni && __builtin_cpu_supports("avx512bf16");
    constexpr int kAvxVnniBit = 4;
    if (name == "avx2" || name == "amx_model") return avx2;
    if (name == "avx_vnni") return avx2 && has_cpuid_bit(1, 0, kAvxVnniBit);
    if (name == "avx512") return avx512;
    if (name == "avx512_vnni") return avx512_vnni;
    if (name == "avx512_bf16") return avx512_bf16;
    if (name == "amx") return avx512_bf16 && can_use_amx();
#elif defined(__aarch64__)
    if (name == "neon") return true;
#if defined(__linux__)
    if (name == "neon_dotprod") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__)
    if (name == "neon_dotprod") return true;  // every Apple processor for the Mac has it
#endif
#endif
    return name == "portable";
}
