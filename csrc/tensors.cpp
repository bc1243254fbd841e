// The entry points that take torch's Python objects. Asking a tensor for its shape, dtype, strides and
// address takes Python longer than a small call takes to compute. DLPack's C exchange API gives all at once.
//
// They only recognise the ordinary case. Anything else is left to Python, which converts it or names the
// fault.
#include <array>
#include <numeric>

#include "activation.hpp"
#include "turnout.h"
#include "weights.hpp"
#include "workspace.hpp"

namespace turnout {
namespace {

// Laid out as DLTensor is in version 1 of DLPack.
struct DlTensor {
    char* data;
    std::int32_t device_type, device_number, dimensions;
    std::uint8_t type_code, bits;
    std::uint16_t lanes;
    const Index *shape, *strides;
    std::uint64_t byte_offset;
};

enum Dtype : Index { kInt64 = -1, kUint8 = -2, kOther = -3 };  // beside those of turnout.h

Index dtype_of(const DlTensor& tensor) {
    enum { kInt, kUnsigned, kFloat, kBfloat = 4 };
    const auto is = [&](int code, int bits) { return tensor.type_code == code && tensor.bits == bits; };
    if (is(kFloat, 32)) return TURNOUT_FLOAT32;
    if (is(kBfloat, 16)) return TURNOUT_BFLOAT16;
    if (is(kFloat, 16)) return TURNOUT_FLOAT16;
    return is(kInt, 64) ? kInt64 : is(kUnsigned, 8) ? kUint8 : kOther;
}

// Reads tensors, and remembers whether all were as expected.
class Reader {
  public:
    explicit Reader(const TurnoutPython& python) : python_(python) {}

    bool ok() const { return ok_; }
    bool expect(bool condition) { return ok_ = ok_ && condition; }

    // A tensor on the CPU whose last `dense` axes are contiguous. After a failure it reads nothing more.
    DlTensor read(void* object, int dense = kAllAxes) {
        constexpr int kCpu = 1;
        DlTensor tensor{};
        if (!ok_ || !expect(python_.read_tensor(object, &tensor) == 0)) return {};
        if (!expect(tensor.device_type == kCpu && tensor.data && tensor.strides && tensor.dimensions > 0))
            return {};
        tensor.data += tensor.byte_offset;
        Index size = 1;
        for (int axis = tensor.dimensions - 1; axis >= std::max(0, tensor.dimensions - dense); --axis) {
            expect(tensor.shape[axis] == 1 || tensor.strides[axis] == size);
            size *= tensor.shape[axis];
        }
        return tensor;
    }

    void* array(const DlTensor& tensor, Index dtype, std::initializer_list<Index> shape) {
        expect(ok_ && dtype_of(tensor) == dtype &&
               std::ranges::equal(std::span(tensor.shape, tensor.dimensions), shape));
        return tensor.data;
    }

    void* optional_array(void* object, Index dtype, std::initializer_list<Index> shape) {
        return object == python_.none ? nullptr : array(read(object), dtype, shape);
    }

    // Weights with as many axes as `shape`, which gets their sizes. Columns count weights, and not bytes.
    TurnoutWeights weights(const TurnoutWeightsObject& object, Index dtype, std::span<Index> shape) {
        const DlTensor tensor = read(object.tensor, 1);
        if (!expect(tensor.dimensions == std::ssize(shape))) return {};
        std::copy_n(tensor.shape, shape.size(), shape.begin());
        if (object.format) {
            expect(object.dtype == dtype && dtype_of(tensor) == kUint8 && object.format > 0 &&
                   object.format <= std::ssize(formats()) &&
                   formats()[object.format - 1].row_bytes(object.columns) == shape.back());
            shape.back() = object.columns;
        } else {
            expect(dtype_of(tensor) == dtype);
        }
        expect(std::ranges::min(shape) > 0);
        return {tensor.data,
                tensor.strides[0],
                tensor.strides[shape.size() - 2],
                object.format,
                object.int8_activations,
                nullptr,
                0,
                0};
    }

  private:
    static constexpr int kAllAxes = 1 << 16;

    const TurnoutPython& python_;
    bool ok_ = true;
};

template <class T>
const float* as_float32(const void* values, Index count) {
    std::vector<float>& cast = reused_list<float>();
    cast.resize(round_up(count, kLanes));
    copy_row(static_cast<const T*>(values), count, cast.data());
    return cast.data();
}

template <class Body>
int without_gil(const TurnoutPython& python, Body body) {
    void* state = python.release_gil();
    const int status = body();
    python.take_gil(state);
    return status;
}

}  // namespace
}  // namespace turnout

using namespace turnout;

int turnout_forward_tensors(const TurnoutTensorCall* objects) try {
    Reader reader(objects->python);
    const DlTensor x = reader.read(objects->x), experts = reader.read(objects->experts),
                   gates = reader.read(objects->gates);
    if (!reader.expect(x.dimensions == 2 && experts.dimensions == 2)) return TURNOUT_BAD_ARGUMENT;
    const Index tokens = x.shape[0], d_model = x.shape[1], top_k = experts.shape[1], dtype = dtype_of(x);

    TurnoutCall call{};
    std::array<Index, 3> in{}, up{}, out{};
    call.w_in = reader.weights(objects->w_in, dtype, in);
    call.w_out = reader.weights(objects->w_out, dtype, out);
    const Index num_experts = out[0], d_hidden = out[2],
                width = d_hidden * (is_gated(objects->activation) ? 2 : 1);
    if (objects->w_up.tensor) {
        call.w_up = reader.weights(objects->w_up, dtype, up);
        reader.expect(up == in);
    }
    reader.expect(in[0] == num_experts && in[1] + up[1] == width && in[2] == d_model && out[1] == d_model);

    call.tokens = tokens, call.top_k = top_k, call.num_experts = num_experts;
    call.d_model = d_model, call.d_hidden = d_hidden, call.dtype = dtype,
    call.activation = objects->activation;
    call.threads = objects->threads, call.parallel_for = objects->python.parallel_for;
    call.x = x.data;
    call.experts = static_cast<Index*>(reader.array(experts, kInt64, {tokens, top_k}));
    call.b_in = reader.optional_array(objects->b_in, dtype, {num_experts, width});
    call.b_out = reader.optional_array(objects->b_out, dtype, {num_experts, d_model});
    void* y = reader.array(reader.read(objects->y), dtype, {tokens, d_model});
    const Index gates_dtype = dtype_of(gates);
    call.gates = static_cast<float*>(reader.array(gates, gates_dtype, {tokens, top_k}));
    if (!reader.expect(gates_dtype >= 0)) return TURNOUT_BAD_ARGUMENT;
    if (gates_dtype == TURNOUT_BFLOAT16) call.gates = as_float32<BFloat16>(gates.data, tokens * top_k);
    if (gates_dtype == TURNOUT_FLOAT16) call.gates = as_float32<Float16>(gates.data, tokens * top_k);
    return without_gil(objects->python, [&] { return turnout_forward(&call, y); });
} catch (const std::bad_alloc&) {
    return TURNOUT_NO_MEMORY;
}

int turnout_linear_tensors(const TurnoutTensorLinear* objects) {
    Reader reader(objects->python);
    const DlTensor x = reader.read(objects->x), y = reader.read(objects->y);
    const Index dtype = dtype_of(x);
    std::array<Index, 2> shape{};
    TurnoutLinear call{};
    call.weights = reader.weights(objects->weights, dtype, shape);
    const auto [outputs, inputs] = shape;
    call.bias = reader.optional_array(objects->bias, dtype, {outputs});
    const int last = x.dimensions - 1;
    if (!reader.ok() || dtype_of(y) != dtype || y.dimensions != x.dimensions || x.shape[last] != inputs ||
        y.shape[last] != outputs || !std::equal(x.shape, x.shape + last, y.shape))
        return TURNOUT_BAD_ARGUMENT;
    call.rows = std::accumulate(x.shape, x.shape + last, Index(1), std::multiplies());
    call.groups = 1, call.inputs = inputs, call.outputs = outputs, call.dtype = dtype;
    call.threads = objects->threads, call.parallel_for = objects->python.parallel_for;
    call.x = x.data;
    return without_gil(objects->python, [&] { return turnout_linear(&call, y.data); });
}
