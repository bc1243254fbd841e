// The passes for the element type that TURNOUT_DTYPE names.
#include "passes.hpp"

#include "backward.hpp"
#include "forward.hpp"
#include "linear.hpp"

namespace turnout {

template <class T>
void Passes<T>::forward(const TurnoutCall& call, void* y) {
    Forward<T>::compute(Problem<T>(call), static_cast<T*>(y));
}

template <class T>
void Passes<T>::backward(const TurnoutCall& call, const void* grad_y, const TurnoutGradients& gradients) {
    Backward<T>::compute(Problem<T>(call), static_cast<const T*>(grad_y), gradients);
}

template <class T>
void Passes<T>::linear(const TurnoutLinear& call, void* y) {
    Linear<T>(call).multiply(static_cast<T*>(y));
}

template <class T>
void Passes<T>::linear_gradient(const TurnoutLinear& call, const void* grad_y, void* grad_weights) {
    Linear<T>(call).gradient(static_cast<const T*>(grad_y), static_cast<T*>(grad_weights));
}

template <class T>
void Passes<T>::forward_float32(const TurnoutCall& call, float* y) {
    Forward<T, float>::compute(Problem<T>(call), y);
}

template <class T>
void Passes<T>::linear_float32(const TurnoutLinear& call, float* y) {
    Linear<T, float>(call).multiply(y);
}

template struct Passes<TURNOUT_DTYPE>;

}  // namespace turnout
