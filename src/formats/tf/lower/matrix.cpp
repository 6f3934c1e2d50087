// Matrix products, bands, diagonals and linear systems.
#include <algorithm>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "ops/cases.h"
#include "ops/solving.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// An input, conjugated if the attribute asks for its adjoint.
Tensor conjugate_if(const TfNode& n, int input, std::string_view adjoint) {
  return is_complex(n.input(input).dtype()) && n.attr(adjoint, false) ? conj(n.input(input)) : n.input(input);
}

Tensor product_in(DType dtype, const TfNode& n, Matmul how) {
  return matrix_product(to_tensor(n.graph(), conjugate_if(n, 0, "adj_x"), dtype),
                        to_tensor(n.graph(), conjugate_if(n, 1, "adj_y"), dtype), how);
}

Tensor mat_mul(const TfNode& n) {
  const DType dtype = n.op() == "SparseMatMul" ? DType::float32 : n.input(0).dtype();
  return with_rank(product_in(dtype, n, {n.attr("transpose_a", false), n.attr("transpose_b", false)}), 2, "a matrix");
}

Tensor batch_mat_mul(const TfNode& n) {
  return product_in(n.dtype("Tout", n.input(0).dtype()), n, {n.attr("adj_x", false), n.attr("adj_y", false)});
}

/// Only the ellipsis broadcasts.
Tensor contract(const TfNode& n) {
  const auto equation = n.attr<std::string>("equation");
  std::string patterns = equation.substr(0, equation.find('-'));
  for (size_t dots = 0; (dots = patterns.find("...")) != std::string::npos;) patterns.replace(dots, 3, "~");
  const Tensor result = einsum(equation, to_operands(n.inputs()));
  check_shapes(patterns, n.inputs());
  return result;
}

/// The first three inputs are the coordinates, the values and the shape of a sparse matrix.
Tensor sparse_dense_mat_mul(const TfNode& n) {
  const int row_axis = n.attr("adjoint_a", false) ? 1 : 0;
  const Tensor coordinates = checked_indices(with_rank(n.input(0), 2, "the coordinates"));
  const Tensor dense = n.attr("adjoint_b", false) ? transpose(conj(n.input(3)), {1, 0}) : n.input(3);
  const Tensor terms =
      expand_dims(conjugate_if(n, 1, "adjoint_a"), {1}) * take(dense, take(coordinates, 1 - row_axis, 1));
  const Tensor zeros = full(n.graph(), {take(n.input(2), row_axis), dim_of(dense, 1)}, 0, terms.dtype());
  return put(zeros, take(coordinates, row_axis, 1), terms, 0, Combine::add);
}

Tensor cross(Tensor a, Tensor b) {
  merge_dims(a->type().dim(-1), 3, "the length of a vector and 3");
  return roll(a, -1, -1) * roll(b, 1, -1) - roll(a, 1, -1) * roll(b, -1, -1);
}

/// A negative count keeps the whole triangle.
Tensor band_part(const TfNode& n) {
  const Tensor x = n.input(0);
  const Tensor below = scalar_index(n.input(1));
  const Tensor above = scalar_index(n.input(2));
  const Tensor diagonal = iota_along(x, -1) - iota_along(x, -2);
  return where(((below < 0) | (-diagonal <= below)) & ((above < 0) | (diagonal <= above)), x, zeros_like(x));
}

/// A run of diagonals, which TensorFlow packs as the rows of a matrix, highest first. A lone one is a vector.
class Band {
 public:
  /// The first versions of the ops have no input `k`, and mean the main diagonal.
  Band(const TfNode& n, int k_input) : lowest_(to_indices(n.graph(), 0)), highest_(lowest_) {
    if (n.inputs().size() > static_cast<size_t>(k_input)) {
      const Tensor k = to_vector(n.graph(), n.input(k_input));
      const int64_t count = case_of(dim_of(k, 0), 3, "the number of bounds of the diagonals");
      if (count == 0 || count > 2) fail("expected a diagonal or a range of them, got {}", k);
      lowest_ = take(k, 0);
      highest_ = take(k, count - 1);
      is_single_ = count == 1 || coincidence_of(equal(lowest_, highest_), 2, "the diagonals") != 0;
      require(k, lowest_ <= highest_, "expected a diagonal or a range of them, but the range is empty");
    }
    if (!n.has("align") && !n.op().ends_with("V3")) return;
    std::tie(upper_to_right_, lower_to_right_) =
        n.choice<std::pair<bool, bool>>("align", {{"RIGHT_LEFT", {true, false}},
                                                  {"RIGHT_RIGHT", {true, true}},
                                                  {"LEFT_LEFT", {false, false}},
                                                  {"LEFT_RIGHT", {false, true}}});
  }

  bool is_single() const { return is_single_; }

  /// The fewest rows and columns for which the longest diagonal has this length.
  Tensor least_rows(Tensor length) const { return length - minimum(highest_, 0); }
  Tensor least_columns(Tensor length) const { return length + maximum(lowest_, 0); }

  Tensor read(Tensor matrices, const Operand& padding) const {
    const Tensor rows = dim_of(matrices, -2);
    const Tensor columns = dim_of(matrices, -1);
    const Tensor count = is_single_ ? to_indices(graph_of(rows), 1) : highest_ - lowest_ + 1;
    const Tensor diagonal = expand_dims(highest_ - iota(count), {1});
    const Tensor place = iota(longest(rows, columns)) - indent(diagonal, rows, columns);
    const Tensor inside = (place >= 0) & (place < length(diagonal, rows, columns));
    const Tensor offsets = (place + maximum(-diagonal, 0)) * columns + place + maximum(diagonal, 0);
    const Tensor packed = pick(matrices, offsets, inside, padding);
    return is_single() ? squeeze(packed, {-2}) : packed;
  }

  Tensor write(Tensor matrices, Tensor packed) const {
    if (is_single()) packed = expand_dims(packed, {-2});
    const Tensor rows = dim_of(matrices, -2);
    const Tensor columns = dim_of(matrices, -1);
    const Tensor width = longest(rows, columns);
    require(packed, equal(dim_of(packed, -2), highest_ - lowest_ + 1) & equal(dim_of(packed, -1), width),
            text("the diagonals {} do not fit the matrices {}", packed->type(), matrices->type()));
    const Tensor row = expand_dims(iota(rows), {1});
    const Tensor diagonal = iota(columns) - row;
    const Tensor offsets =
        (highest_ - diagonal) * width + minimum(row, iota(columns)) + indent(diagonal, rows, columns);
    return pick(packed, offsets, (diagonal >= lowest_) & (diagonal <= highest_), matrices);
  }

 private:
  static Tensor length(Tensor diagonal, Tensor rows, Tensor columns) {
    return minimum(rows + minimum(diagonal, 0), columns - maximum(diagonal, 0));
  }

  static Tensor pick(Tensor matrices, Tensor offsets, Tensor valid, const Operand& otherwise) {
    const Tensor flat = merge_axes(matrices, matrices.rank() - 2, matrices.rank());
    return where(valid, take(flat, where(valid, offsets, 0), -1), otherwise);
  }

  Tensor longest(Tensor rows, Tensor columns) const {
    return minimum(rows + minimum(highest_, 0), columns - maximum(lowest_, 0));
  }

  /// How much padding comes before a diagonal in its packed row.
  Tensor indent(Tensor diagonal, Tensor rows, Tensor columns) const {
    const Tensor to_right = ((diagonal >= 0) & upper_to_right_) | ((diagonal <= 0) & lower_to_right_);
    return where(to_right, longest(rows, columns) - length(diagonal, rows, columns), 0);
  }

  Tensor lowest_;
  Tensor highest_;
  bool is_single_ = true;
  bool upper_to_right_ = false;
  bool lower_to_right_ = false;
};

Tensor matrix_diag_part(const TfNode& n) {
  return Band(n, 1).read(n.input(0), n.inputs().size() > 2 ? n.input(2) : to_tensor(n.graph(), 0, n.input(0).dtype()));
}

Tensor matrix_set_diag(const TfNode& n) { return Band(n, 2).write(n.input(0), n.input(1)); }

/// A size of -1 is as small as it can be; if both are, the matrices are square.
Tensor matrix_diag(const TfNode& n) {
  const Band band(n, 1);
  const Tensor packed = n.input(0);
  const bool sized = n.inputs().size() > 1;
  const auto asked = [&](int input) { return sized ? scalar_index(n.input(input)) : to_indices(n.graph(), -1); };
  const Tensor least_rows = band.least_rows(dim_of(packed, -1));
  const Tensor least_columns = band.least_columns(dim_of(packed, -1));
  const auto chosen = [&](int input, int other, Tensor least) {
    return where(asked(input) < 0, where(asked(other) < 0, maximum(least_rows, least_columns), least), asked(input));
  };
  const Tensor batch = dims_between(packed, 0, packed.rank() - (band.is_single() ? 1 : 2));
  return band.write(full(n.graph(), {batch, chosen(2, 3, least_rows), chosen(3, 2, least_columns)},
                         sized ? Operand(n.input(4)) : 0, packed.dtype()),
                    packed);
}

/// Unlike the ops above, these two pair every axis with a second one.
Tensor diag(Tensor x) {
  const Tensor flat = flatten(x);
  const Tensor matrix = where(one_hot(iota_along(flat, 0), dim_of(flat, 0), DType::boolean), flat, 0);
  return reshape(matrix, {shape_of(x), shape_of(x)});
}

Tensor diag_part(Tensor x) {
  const Tensor shape = dims_between(x, 0, x.rank() / 2);
  if (x.rank() % 2 != 0) fail("expected an even rank, got {}", x->type());
  require(x, all(equal(shape, dims_between(x, x.rank() / 2, x.rank()))), "the two halves of the shape differ");
  return reshape(take(flatten(x), iota(prod(shape)) * (prod(shape) + 1)), shape);
}

Tensor coefficients(const TfNode& n, Tensor a) { return n.attr("adjoint", false) ? swapaxes(conj(a), -1, -2) : a; }

Tensor is_on_diagonal(Tensor a) { return equal(iota_along(a, -1), iota_along(a, -2)); }

Tensors log_determinant(const TfNode& n) {
  const Tensor pivots = signed_pivots(n.input(0));
  return {prod(sign(pivots), {-1}), sum(log(abs(pivots)), {-1})};
}

Tensor matrix_solve(const TfNode& n) { return solve(coefficients(n, n.input(0)), n.input(1)); }

Tensor inverse(const TfNode& n) {
  const Tensor a = coefficients(n, n.input(0));
  return solve(a, broadcast_to(cast(is_on_diagonal(a), a.dtype()), shape_of(a)));
}

/// Reads only one triangle, and broadcasts the batch axes.
Tensor triangular_solve(const TfNode& n) {
  const Tensor a = coefficients(n, n.attr("lower", true) ? tril(n.input(0)) : triu(n.input(0)));
  const Tensor b = n.input(1);
  const Tensor shape = shape_of(matrix_product(a, b, {}));
  return solve(broadcast_to(a, {slice(shape, {0}, {-1}, {0}), dim_of(a, -1)}), broadcast_to(b, shape));
}

/// Reads only the lower triangle, but has the symmetric gradient of a function of symmetric matrices.
Tensor cholesky(Tensor given) {
  expect_float(given->type());
  const Tensor mirrored = swapaxes(square_matrices(given), -1, -2);
  const Tensor a = differentiate_as(tril(given) + triu(mirrored, 1), 0.5 * (given + mirrored));
  const Tensor size = dim_of(a, -1);
  return repeat(size, {a, zeros_like(a)}, [&](Tensor k, const Tensors& state) -> Tensors {
    const Tensor rest = where(iota(size) >= k, take(state[0], k, -1), 0);
    const Tensor column = expand_dims(rest / expand_dims(sqrt(take(rest, k, -1)), {-1}), {-1});
    return {state[0] - column * swapaxes(column, -1, -2), where(equal(iota(size), k), column, state[1])};
  })[1];
}

constexpr Lowering kMatrices[] = {
    {"MatMul SparseMatMul", mat_mul},
    {"BatchMatMul", batch_mat_mul, kAllInputs, {}, "*__,*__"},
    {"BatchMatMulV2 BatchMatMulV3", batch_mat_mul},
    {"Einsum", contract},
    {"SparseTensorDenseMatMul", sparse_dense_mat_mul, kAllInputs, {}, "n_,n"},
    {"Cross", binary<cross>, kAllInputs, {}, "*,*"},
    {"MatrixBandPart", band_part},
    {"MatrixDiag MatrixDiagV2 MatrixDiagV3", matrix_diag},
    {"MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", matrix_diag_part},
    {"MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", matrix_set_diag, kAllInputs, {}, "*__,*_"},
    {"Diag", unary<diag>},
    {"DiagPart", unary<diag_part>},

    {"MatrixDeterminant", unary<determinant>},
    {"LogMatrixDeterminant", log_determinant, kAllInputs, "sign log_abs_determinant"},
    {"MatrixInverse", inverse},
    {"MatrixSolve", matrix_solve},
    {"MatrixTriangularSolve", triangular_solve},
    {"Cholesky", unary<cholesky>},
};

}  // namespace

Lowerings matrix_lowerings() { return kMatrices; }

}  // namespace regraft::tf
