// The Python module turnout._shortcut: the shortest way from torch's tensors to the kernel, for inference.
//
// Asking tensors for their shapes, dtypes, strides and addresses takes Python several times as long as a
// small call takes to compute. DLPack's C exchange API gives all of that at once, with no torch headers. The
// functions here recognise only the ordinary case. For anything else they return None, and Python converts
// the input or names the fault.
#include <Python.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <new>
#include <span>
#include <vector>

#include "turnout.h"

namespace {

using Index = std::int64_t;

// Laid out as DLTensor and DLPackExchangeAPI are in version 1 of DLPack.
struct DlTensor {
    char* data;
    std::int32_t device_type, device_number, dimensions;
    std::uint8_t type_code, bits;
    std::uint16_t lanes;
    const Index *shape, *strides;
    std::uint64_t byte_offset;
};

struct DlExchange {
    std::uint32_t major_version, minor_version;
    void* others[4];
    int (*read_tensor)(void* object, DlTensor* tensor);
};

enum : Index { kInt64 = -1, kUint8 = -2, kOtherDtype = -3 };  // beside the dtypes of turnout.h

Index dtype_of(const DlTensor& tensor) {
    enum { kInt, kUnsigned, kFloat, kBfloat = 4 };
    const auto is = [&](int code, int bits) { return tensor.type_code == code && tensor.bits == bits; };
    if (is(kFloat, 32)) return TURNOUT_FLOAT32;
    if (is(kBfloat, 16)) return TURNOUT_BFLOAT16;
    if (is(kFloat, 16)) return TURNOUT_FLOAT16;
    return is(kInt, 64) ? kInt64 : is(kUnsigned, 8) ? kUint8 : kOtherDtype;
}

// Owns a reference, or is null after an error.
class Object {
  public:
    explicit Object(PyObject* owned) : object_(owned) {}
    Object(const Object&) = delete;
    ~Object() { Py_XDECREF(object_); }
    operator PyObject*() const { return object_; }

  private:
    PyObject* object_;
};

struct Names {
    static PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }
    PyObject *requires_grad = name("requires_grad"), *dtype = name("dtype"), *new_empty = name("new_empty"),
             *native_code = name("native_code"), *gated = name("gated"), *gate = name("gate"),
             *up = name("up"), *packed = name("packed"), *format = name("format"), *width = name("width"),
             *is_transposed = name("is_transposed"), *activations = name("activations");
};

// What `bind` was given. Its arguments stay alive beside it.
struct Bound {
    decltype(&turnout_forward) forward;
    decltype(&turnout_linear) linear;
    decltype(&turnout_format_number) format_number;
    TurnoutParallelFor parallel_for;
    Index largest_result;
    PyObject *tensor_type, *parameter_type, *quantized_type, *gate_and_up_type;
    PyObject *activations, *is_grad_enabled, *get_num_threads, *empty_like;
    const DlExchange* exchange;
    Names names;
};

// Reads one call's arguments, and remembers whether all were as expected. After a failure it reads no more.
class Reader {
  public:
    explicit Reader(PyObject* self)
        : bound(*static_cast<const Bound*>(PyCapsule_GetPointer(PyTuple_GetItem(self, 0), nullptr))),
          records_gradients_(Object(PyObject_CallNoArgs(bound.is_grad_enabled)) != Py_False) {}

    const Bound& bound;

    bool ok() const { return ok_; }
    bool expect(bool condition) { return ok_ = ok_ && condition; }

    Object attribute(PyObject* object, PyObject* name) {
        PyObject* value = ok_ ? PyObject_GetAttr(object, name) : nullptr;
        expect(value);
        return Object(value);
    }

    Index integer(PyObject* object) {
        return expect(object && PyLong_Check(object)) ? PyLong_AsLongLong(object) : 0;
    }

    // A plain CPU tensor that needs no gradient, and whose last `dense` axes are contiguous.
    DlTensor tensor(PyObject* object, int dense = kAllAxes) {
        constexpr int kCpu = 1;
        DlTensor tensor{};
        expect(object && (is_a(object, bound.tensor_type) || is_a(object, bound.parameter_type)));
        if (!expect_frozen(object) || !expect(bound.exchange->read_tensor(object, &tensor) == 0)) return {};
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

    void* array(const DlTensor& tensor, Index dtype, std::span<const Index> shape) {
        expect(dtype_of(tensor) == dtype &&
               std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.dimensions));
        return tensor.data;
    }

    void* bias(PyObject* object, Index dtype, std::span<const Index> shape) {
        return object == Py_None ? nullptr : array(tensor(object), dtype, shape);
    }

    // Weights for the tokens `x`, with as many axes as `shape`, which gets their sizes.
    TurnoutWeights weights(PyObject* object, PyObject* x, Index dtype, std::span<Index> shape) {
        const Names& names = bound.names;
        const bool is_quantized = expect(object) && is_a(object, bound.quantized_type);
        const DlTensor rows = is_quantized ? tensor(attribute(object, names.packed), 1) : tensor(object, 1);
        if (!expect(rows.dimensions == Index(shape.size()) &&
                    dtype_of(rows) == (is_quantized ? kUint8 : dtype)))
            return {};
        std::copy_n(rows.shape, shape.size(), shape.begin());
        TurnoutWeights weights{
            rows.data, rows.strides[0], rows.strides[shape.size() - 2], 0, false, nullptr, 0, 0};
        if (is_quantized) {
            expect_frozen(object);
            expect(attribute(object, names.is_transposed) == Py_False);
            expect(attribute(object, names.dtype) == attribute(x, names.dtype));
            shape.back() = integer(attribute(object, names.width));
            const Object format = attribute(object, names.format),
                         activations = attribute(object, names.activations);
            const char* name = ok_ ? PyUnicode_AsUTF8AndSize(format, nullptr) : nullptr;
            if (!expect(name)) return {};
            weights.format = bound.format_number(name);  // the kernel refuses "fp8", which has no scales here
            weights.int8_activations = PyUnicode_CompareWithASCIIString(activations, "int8") == 0;
        }
        expect(*std::min_element(shape.begin(), shape.end()) > 0);
        return weights;
    }

    static bool is_a(PyObject* object, PyObject* type) {
        return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type;
    }

    // Runs the kernel without the GIL, and returns `y` if it succeeded.
    template <class Call>
    PyObject* finish(int (*kernel)(const Call*, void*), Call call, PyObject* y, void* y_data) {
        if (ok_) call.threads = integer(Object(PyObject_CallNoArgs(bound.get_num_threads)));
        if (!ok_) return give_up();
        call.parallel_for = bound.parallel_for;
        PyThreadState* state = PyEval_SaveThread();
        const int status = kernel(&call, y_data);
        PyEval_RestoreThread(state);
        return status == TURNOUT_OK ? Py_NewRef(y) : give_up();
    }

    // The ordinary way meets any error again, and words it. An interruption must not be swallowed.
    static PyObject* give_up() {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
        PyErr_Clear();
        return Py_NewRef(Py_None);
    }

  private:
    static constexpr int kAllAxes = 1 << 16;

    bool expect_frozen(PyObject* object) {
        return expect(!records_gradients_ || attribute(object, bound.names.requires_grad) == Py_False);
    }

    bool records_gradients_, ok_ = true;
};

// The gates as float32. transformers gives them in the model's dtype.
const float* float32_gates(Reader& reader, const DlTensor& gates, Index tokens, Index top_k) {
    const bool is_bfloat16 = dtype_of(gates) == TURNOUT_BFLOAT16;
    const void* data =
        reader.array(gates, is_bfloat16 ? TURNOUT_BFLOAT16 : TURNOUT_FLOAT32, std::array{tokens, top_k});
    if (!reader.ok() || !is_bfloat16) return static_cast<const float*>(data);
    thread_local std::vector<float> cast;
    cast.resize(tokens * top_k);
    for (std::size_t i = 0; i < cast.size(); ++i)
        cast[i] = std::bit_cast<float>(std::uint32_t(static_cast<const std::uint16_t*>(data)[i]) << 16);
    return cast.data();
}

// experts(x, experts, gates, w_in, w_out, b_in, b_out, activation)
PyObject* experts(PyObject* self, PyObject* const* arguments, Py_ssize_t count) try {
    if (count != 8) return PyErr_Format(PyExc_TypeError, "expected 8 arguments, got %zd", count);
    PyObject *x_object = arguments[0], *w_in = arguments[3];
    Reader reader(self);
    const Bound& bound = reader.bound;
    const DlTensor x = reader.tensor(x_object), chosen = reader.tensor(arguments[1]);
    if (!reader.expect(x.dimensions == 2 && chosen.dimensions == 2)) return reader.give_up();

    TurnoutCall call{};
    call.tokens = x.shape[0], call.top_k = chosen.shape[1], call.d_model = x.shape[1],
    call.dtype = dtype_of(x);
    PyObject* activation = PyDict_GetItem(bound.activations, arguments[7]);
    reader.expect(activation && call.dtype >= 0 &&
                  call.tokens * call.d_model * x.bits / 8 < bound.largest_result);
    call.activation = reader.integer(reader.attribute(activation, bound.names.native_code));
    const bool gated = reader.attribute(activation, bound.names.gated) == Py_True;

    std::array<Index, 3> in{}, up{}, out{};
    if (Reader::is_a(w_in, bound.gate_and_up_type)) {
        call.w_in = reader.weights(reader.attribute(w_in, bound.names.gate), x_object, call.dtype, in);
        call.w_up = reader.weights(reader.attribute(w_in, bound.names.up), x_object, call.dtype, up);
        reader.expect(up == in);
    } else {
        call.w_in = reader.weights(w_in, x_object, call.dtype, in);
    }
    call.w_out = reader.weights(arguments[4], x_object, call.dtype, out);
    call.num_experts = out[0], call.d_hidden = out[2];
    const Index width = gated ? 2 * call.d_hidden : call.d_hidden;
    reader.expect(in[0] == call.num_experts && in[1] + up[1] == width && in[2] == call.d_model &&
                  out[1] == call.d_model);

    call.x = x.data;
    call.experts =
        static_cast<const Index*>(reader.array(chosen, kInt64, std::array{call.tokens, call.top_k}));
    call.gates = float32_gates(reader, reader.tensor(arguments[2]), call.tokens, call.top_k);
    call.b_in = reader.bias(arguments[5], call.dtype, std::array{call.num_experts, width});
    call.b_out = reader.bias(arguments[6], call.dtype, std::array{call.num_experts, call.d_model});
    if (!reader.ok()) return reader.give_up();
    const Object y(PyObject_CallFunctionObjArgs(bound.empty_like, x_object, nullptr));
    void* y_data = reader.array(reader.tensor(y), call.dtype, std::array{call.tokens, call.d_model});
    return reader.finish(bound.forward, call, y, y_data);
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

// linear(x, weight, bias)
PyObject* linear(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected 3 arguments, got %zd", count);
    Reader reader(self);
    const DlTensor x = reader.tensor(arguments[0]);
    TurnoutLinear call{};
    std::array<Index, 2> weights{};
    call.x = x.data, call.dtype = dtype_of(x), call.groups = 1, call.rows = 1;
    call.weights = reader.weights(arguments[1], arguments[0], call.dtype, weights);
    call.outputs = weights[0], call.inputs = weights[1];
    call.bias = reader.bias(arguments[2], call.dtype, std::array{call.outputs});
    std::array<Index, 8> sizes;
    const int last = x.dimensions - 1;
    if (!reader.ok() || call.dtype < 0 || last >= Index(sizes.size()) || x.shape[last] != call.inputs)
        return reader.give_up();

    const Object shape(PyTuple_New(x.dimensions));
    if (!shape) return nullptr;
    for (int axis = 0; axis <= last; ++axis) {
        sizes[axis] = axis < last ? x.shape[axis] : call.outputs;
        call.rows *= axis < last ? x.shape[axis] : 1;
        PyObject* size = PyLong_FromLongLong(sizes[axis]);
        if (!size || PyTuple_SetItem(shape, axis, size) != 0) return nullptr;
    }
    const Object y(
        PyObject_CallMethodObjArgs(arguments[0], reader.bound.names.new_empty, (PyObject*)shape, nullptr));
    void* y_data = reader.array(reader.tensor(y), call.dtype, std::span(sizes).first(x.dimensions));
    return reader.finish(reader.bound.linear, call, y, y_data);
}

template <auto Function>
PyObject* new_function(const char* name, PyObject* self) {
    static PyMethodDef definition{name, (PyCFunction)(void (*)())Function, METH_FASTCALL, nullptr};
    return PyCFunction_NewEx(&definition, self, nullptr);
}

// Returns (experts, linear) for one variant of the kernel, or None for another version of DLPack.
// kernels/shortcut.py names the arguments.
PyObject* bind(PyObject*, PyObject* arguments) {
    Bound b{};
    unsigned long long addresses[4];
    long long largest_result;
    PyObject* exchange;
    if (!PyArg_ParseTuple(arguments, "(KKKK)(OOOO)(OOO)O!LO", &addresses[0], &addresses[1], &addresses[2],
                          &addresses[3], &b.tensor_type, &b.parameter_type, &b.quantized_type,
                          &b.gate_and_up_type, &b.is_grad_enabled, &b.get_num_threads, &b.empty_like,
                          &PyDict_Type, &b.activations, &largest_result, &exchange))
        return nullptr;
    b.exchange = static_cast<const DlExchange*>(PyCapsule_GetPointer(exchange, "dlpack_exchange_api"));
    if (!b.exchange || b.exchange->major_version != 1 || !b.exchange->read_tensor) return Reader::give_up();
    b.forward = reinterpret_cast<decltype(b.forward)>(addresses[0]);
    b.linear = reinterpret_cast<decltype(b.linear)>(addresses[1]);
    b.format_number = reinterpret_cast<decltype(b.format_number)>(addresses[2]);
    b.parallel_for = reinterpret_cast<TurnoutParallelFor>(addresses[3]);
    b.largest_result = largest_result;

    const auto free_bound = [](PyObject* capsule) {
        delete static_cast<Bound*>(PyCapsule_GetPointer(capsule, nullptr));
    };
    const Object self(
        Py_BuildValue("NO", PyCapsule_New(new (std::nothrow) Bound(b), nullptr, free_bound), arguments));
    if (!self) return nullptr;
    return Py_BuildValue("NN", new_function<experts>("experts", self), new_function<linear>("linear", self));
}

}  // namespace

PyMODINIT_FUNC PyInit__shortcut() {
    static PyMethodDef methods[] = {{"bind", bind, METH_VARARGS, nullptr}, {}};
    static PyModuleDef module{
        PyModuleDef_HEAD_INIT, "_shortcut", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};
    PyObject* made = PyModule_Create(&module);
    if (made && PyModule_AddIntConstant(made, "INTERFACE_VERSION", TURNOUT_INTERFACE_VERSION) != 0)
        Py_CLEAR(made);
    return made;
}
