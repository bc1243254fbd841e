// The entry points: check the arguments, pick the element type, and turn failures into statuses.
#include "turnout.h"

#include <stdexcept>
#include <string_view>

#include "backward.hpp"
#include "forward.hpp"

namespace turnout {
namespace {

bool is_valid(const TurnoutCall& call) {
    return call.tokens >= 0 && call.top_k >= 0 && call.num_experts > 0 && call.d_model > 0 &&
           call.d_hidden > 0 && call.activation >= TURNOUT_SWIGLU && call.activation <= TURNOUT_RELU2 &&
           call.threads > 0 && call.parallel_for;
}

template <class Pass>
int run(const TurnoutCall& call, Pass pass) {
    if (!is_valid(call)) return TURNOUT_BAD_ARGUMENT;
    int status = TURNOUT_OK;
    try {
        switch (call.dtype) {
            case TURNOUT_FLOAT32: pass(Problem<float>(call)); break;
            case TURNOUT_BFLOAT16: pass(Problem<BFloat16>(call)); break;
            case TURNOUT_FLOAT16: pass(Problem<Float16>(call)); break;
            default: status = TURNOUT_BAD_ARGUMENT;
        }
    } catch (const Failure& failure) {
        status = failure.status;
    } catch (const std::bad_alloc&) {
        status = TURNOUT_NO_MEMORY;
    } catch (const std::length_error&) {
        status = TURNOUT_NO_MEMORY;
    }
    Workspace::of_this_thread().trim();
    return status;
}

}  // namespace
}  // namespace turnout

using namespace turnout;

int turnout_forward(const TurnoutCall* call, void* y) {
    return run(*call,
               [&]<class T>(const Problem<T>& problem) { Forward<T>::compute(problem, static_cast<T*>(y)); });
}

int turnout_backward(const TurnoutCall* call, const void* grad_y, const TurnoutGradients* gradients) {
    if (!call->preactivations && call->tokens * call->top_k > 0) return TURNOUT_BAD_ARGUMENT;
    return run(*call, [&]<class T>(const Problem<T>& problem) {
        Backward<T>::compute(problem, static_cast<const T*>(grad_y), *gradients);
    });
}

int turnout_interface_version(void) { return TURNOUT_INTERFACE_VERSION; }

int turnout_can_run(const char* variant) {
    const std::string_view name = variant;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (name == "avx2") return avx2;
    if (name == "avx512") return avx512;
    if (name == "avx512_bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
    if (name == "neon") return true;
#endif
    return name == "portable";
}
