// The kernel as a program, for where Python cannot go: under the sanitizers, and under an emulator.
//
// Standard input holds problems: 0 for experts, 1 for routing or 2 for a linear map, the sizes, then
// each array led by its length in bytes. For each, standard output gets the status, then the results. Every
// array is its own allocation of exactly its size, so that AddressSanitizer sees any step past its end.
// Problem 3 asks whether the processor can run a variant, and 4 whether the last pass allocated memory.
// Problem 5 is a call of one of seven other kinds: its structs and arrays, and then where their pointers point.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <span>
#include <thread>
#include <vector>

#include "turnout.h"

namespace {

std::atomic<int> allocations;

// As torch's tensors are, so that the kernel takes the same paths.
struct Array {
    int64_t bytes;
    void* data = nullptr;

    explicit Array(int64_t bytes) : bytes(bytes) {
        if (bytes > 0 && posix_memalign(&data, 64, bytes) != 0) std::abort();
    }
    explicit Array(std::FILE* file) : Array(read_number(file)) {
        if (bytes > 0 && std::fread(data, bytes, 1, file) != 1) std::abort();
    }
    Array(const Array&) = delete;
    ~Array() { std::free(data); }

    static int64_t read_number(std::FILE* file) {
        int64_t number;
        if (std::fread(&number, sizeof number, 1, file) != 1) std::exit(0);
        return number;
    }
};

int64_t element_bytes(int64_t dtype) { return dtype == TURNOUT_FLOAT32 ? 4 : 2; }

// Four numbers, and then the values and the scales.
struct Weights {
    const Array numbers{stdin}, values{stdin}, scales{stdin};

    TurnoutWeights of(int64_t experts, int64_t rows, int64_t dtype) const {
        const int64_t* fields = static_cast<int64_t*>(numbers.data);
        const int64_t format = fields[0], unit = format ? 1 : element_bytes(dtype);
        const int64_t expert_stride = values.bytes / unit / experts;
        return {values.data, expert_stride, expert_stride / rows,
                format,      fields[1],     static_cast<float*>(scales.data),
                fields[2],   fields[3]};
    }
    // Only unquantised weights have a gradient.
    int64_t gradient_bytes() const { return static_cast<int64_t*>(numbers.data)[0] ? 0 : values.bytes; }
};

// The rank and the three strides of B, and then both factors.
struct Adapter {
    const Array numbers{stdin}, a{stdin}, b{stdin};

    TurnoutLowRank described() const {
        const int64_t* fields = static_cast<int64_t*>(numbers.data);
        return {fields[0], 0.7,      static_cast<float*>(a.data), static_cast<float*>(b.data), fields[1],
                fields[2], fields[3]};
    }
};

int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                     void* context) {
    std::vector<std::thread> threads;
    for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
    for (std::thread& thread : threads) thread.join();
    return 0;
}

template <class Arrays = std::span<const Array>>
void answer(int status, const Arrays& results) {
    std::fputc(status, stdout);
    for (const Array& array : results) {
        if (status == TURNOUT_OK && array.bytes > 0) std::fwrite(array.data, array.bytes, 1, stdout);
    }
    std::fflush(stdout);
}

void solve_routing() {
    TurnoutRouting routing{};
    for (int64_t* field : {&routing.tokens, &routing.top_k, &routing.num_experts, &routing.threads}) {
        *field = Array::read_number(stdin);
    }
    const Array logits(stdin), probs(stdin);
    const Array out[] = {Array(routing.tokens * routing.top_k * 8), Array((2 + 5 * routing.num_experts) * 8)};
    routing.parallel_for = parallel_for;
    routing.logits = static_cast<float*>(logits.data);
    routing.probs = static_cast<float*>(probs.data);
    routing.experts = static_cast<int64_t*>(out[0].data);
    const int status = turnout_choose(&routing);
    answer(status ? status : turnout_tally(&routing, static_cast<double*>(out[1].data)), out);
}

void solve_experts() {
    TurnoutCall call{};
    for (int64_t* field : {&call.tokens, &call.top_k, &call.num_experts, &call.d_model, &call.d_hidden,
                           &call.dtype, &call.activation, &call.threads}) {
        *field = Array::read_number(stdin);
    }
    const Array x(stdin), experts(stdin), gates(stdin);
    const Weights w_in, w_up, w_out;
    const Array b_in(stdin), b_out(stdin), grad_y(stdin);
    const Adapter lora_in, lora_out;
    const bool gated = call.activation <= TURNOUT_GEGLU || call.activation == TURNOUT_CAPPED_SWIGLU;
    const int64_t width = gated ? 2 * call.d_hidden : call.d_hidden;
    const Array saved(call.tokens * call.top_k * width * element_bytes(call.dtype));
    call.parallel_for = parallel_for;
    call.x = x.data;
    call.experts = static_cast<int64_t*>(experts.data);
    call.gates = static_cast<float*>(gates.data);
    call.w_in = w_in.of(call.num_experts, w_up.values.data ? call.d_hidden : width, call.dtype);
    call.w_up = w_up.of(call.num_experts, call.d_hidden, call.dtype);
    call.w_out = w_out.of(call.num_experts, call.d_model, call.dtype);
    call.b_in = b_in.data;
    call.b_out = b_out.data;
    call.preactivations = saved.data;
    call.lora_in = lora_in.described();
    call.lora_out = lora_out.described();

    const Array out[] = {Array(x.bytes),
                         Array(x.bytes),
                         Array(gates.bytes),
                         Array(w_in.gradient_bytes()),
                         Array(w_out.gradient_bytes()),
                         Array(b_in.bytes),
                         Array(b_out.bytes),
                         Array(lora_in.a.bytes),
                         Array(lora_in.b.bytes),
                         Array(lora_out.a.bytes),
                         Array(lora_out.b.bytes)};
    const auto floats = [&](int number) { return static_cast<float*>(out[number].data); };
    const TurnoutGradients gradients{out[1].data, floats(2), out[3].data, out[4].data, out[5].data,
                                     out[6].data, floats(7), floats(8),   floats(9),   floats(10)};
    allocations = 0;
    int status = turnout_forward(&call, out[0].data);
    if (status == TURNOUT_OK) status = turnout_backward(&call, grad_y.data, &gradients);
    answer(status, out);
}

void solve_linear() {
    TurnoutLinear call{};
    for (int64_t* field : {&call.rows, &call.groups, &call.inputs, &call.outputs, &call.dtype,
                           &call.transposed, &call.threads}) {
        *field = Array::read_number(stdin);
    }
    const Array x(stdin);
    const Weights weights;
    const Array bias(stdin), ends(stdin), grad_y(stdin);
    call.parallel_for = parallel_for;
    call.x = x.data;
    call.ends = static_cast<int32_t*>(ends.data);
    call.weights = weights.of(call.groups, call.transposed ? call.inputs : call.outputs, call.dtype);
    call.bias = bias.data;
    const Array out[] = {Array(grad_y.bytes),
                         Array(call.groups * call.inputs * call.outputs * element_bytes(call.dtype))};
    allocations = 0;
    const int status = turnout_linear(&call, out[0].data);
    answer(status ? status : turnout_linear_gradient(&call, grad_y.data, out[1].data), out);
}

// In these, the other arguments follow the call's struct.
template <bool Backward>
int attend(const TurnoutSelfAttention* call) {
    const auto* out = reinterpret_cast<const TurnoutHeads*>(call + 1);
    return turnout_self_attention(
        call, out, Backward ? reinterpret_cast<const TurnoutHeadGradients*>(out + 1) : nullptr);
}

template <bool Backward>
int adapt(const TurnoutAdapter* call) {
    const auto* arrays = reinterpret_cast<float* const*>(call + 1);
    return Backward ? turnout_adapter_gradients(call, arrays[0], arrays[1], arrays[2], arrays[3])
                    : turnout_adapter(call, arrays[0], arrays[1]);
}

void solve_described() {
    const int64_t kind = Array::read_number(stdin);
    std::deque<Array> arrays;
    for (int64_t count = Array::read_number(stdin); count > 0; --count) arrays.emplace_back(stdin);
    struct Pointer {
        int64_t array, offset, target, target_offset;
    };
    const Array pointers(stdin);
    for (const Pointer& p :
         std::span(static_cast<Pointer*>(pointers.data), pointers.bytes / sizeof(Pointer))) {
        const char* target = static_cast<char*>(arrays[p.target].data) + p.target_offset;
        std::memcpy(static_cast<char*>(arrays[p.array].data) + p.offset, &target, sizeof target);
    }
    const auto run = [&]<class Call>(int (*function)(const Call*)) {
        Call* call = static_cast<Call*>(arrays[0].data);
        call->parallel_for = parallel_for;
        return function(call);
    };
    if (kind < 2) return answer(kind ? run(turnout_step) : run(turnout_block), arrays);
    if (kind < 4) return answer(run(kind == 3 ? attend<true> : attend<false>), arrays);
    if (kind == 6) return answer(run(turnout_rms_norm), arrays);
    if (kind == 7) return answer(run(turnout_rotate), arrays);
    if (kind == 8) return answer(run(turnout_convolve), arrays);
    answer(run(kind == 5 ? adapt<true> : adapt<false>), arrays);
}

void tell_if_runnable() { answer(turnout_can_run(static_cast<char*>(Array(stdin).data)), {}); }

void tell_if_allocated() { answer(allocations > 0, {}); }

}  // namespace

extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const void*, size_t),
                                                         void (*)(const void*));

int main() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_install_malloc_and_free_hooks([](const void*, size_t) { ++allocations; }, [](const void*) {});
#endif
    turnout_can_run("amx");  // it asks Linux for the tiles
    void (*const solvers[])() = {solve_experts,    solve_routing,     solve_linear,
                                 tell_if_runnable, tell_if_allocated, solve_described};
    while (true) solvers[Array::read_number(stdin)]();
}
