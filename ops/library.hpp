// What the files that define the standard ops share.
#pragma once

#include <initializer_list>
#include <string>

#include "kernels.hpp"

namespace standard {

using dlop::Library, dlop::Mutable, dlop::OptionalInput, dlop::OptionalOutput;

// `signature` with "$" replaced by `name`.
std::string named(const char* text, const char* name);

// The same, and with T being any of the four floats. `clauses` are further ones for its `where`.
std::string on_floats(const char* signature, const char* name = "", const char* clauses = "");

// A tensor in a braced list, which may be a view that ends with the statement.
template <class Access>
struct Operand {
  template <class Given>
  Operand(const Given& given) : tensor(&static_cast<const Access&>(given).raw()) {}

  const DlopTensor* tensor;
};

// Runs an elementwise function on tensors of one shape and any strides. `scale` is its attribute, if it has
// one.
void apply(OpResource& res, const DlopElementwise& function, std::initializer_list<Operand<Input>> inputs,
           std::initializer_list<Operand<Output>> outputs, double scale = 1);

// A tensor as the matrix of its last dimension's rows.
template <class Tensor>
auto matrix(const Tensor& tensor) {
  const Rows rows = rows_of(tensor);
  return tensor.reshaped({rows.count, rows.width});
}

// `row` in the shape of `model`.
dlop::View<Input> repeated(const Input& row, const Input& model);

// For an output that may reuse an input.
inline void copy_unless_same(OpResource& res, const Input& from, const Output& to) {
  if (address(from) != address(to)) res.copy(from, to);
}

// The compiled functions of elementwise.cpp.
const DlopElementwise& activation_backward_function(Activation kind);
const DlopElementwise& scale_function();
const DlopElementwise& add_scaled_function();

// Sums the rows of grad_y.
void sum_rows(OpResource& res, const Input& grad_y, const Output& grad_bias);

// An activation's backward, and in the same pass the sum of grad_x's rows, if that is wanted.
void activation_gradient(OpResource& res, Activation kind, const Input& grad_y, const Input& x,
                         const Output& grad_x, const OptionalOutput& grad_bias);

void define_elementwise_ops(Library& lib);
void define_fp8_ops(Library& lib);
void define_linear_ops(Library& lib);
void define_norm_ops(Library& lib);
void define_view_ops(Library& lib);

}  // namespace standard
