// Sparse and data-dependent tensors, whose sizes the host cannot tell from shapes.
#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

struct Csr : Borrowed {
  Csr(Sizes shape, Sizes starts, Sizes at, const Floats& stored)
      : Borrowed(nullptr, std::move(shape)),
        row_starts(std::move(starts)),
        columns(std::move(at)),
        value_part({std::ssize(stored)}, stored),
        index_part(columns.data(), {std::ssize(columns)}, {}, i64),
        indptr_part(row_starts.data(), {std::ssize(row_starts)}, {}, i64) {
    format = DLOP_FORMAT_CSR;
    values = &value_part.dl;
    indices = &index_part.dl;
    indptr = &indptr_part.dl;
  }

  Sizes row_starts;
  Sizes columns;
  Array value_part;
  Borrowed index_part;
  Borrowed indptr_part;
};

TEST(Sparse, BadIndicesNeverReachTheKernel) {
  int runs = 0;
  host::BoundCall call(host::Context(),
                       load_op("f(a: csr f32[M, K]) -> ()", [&](const DlopCall&) { return ++runs * 0; }));
  const auto refusal = [&](const Csr& a) { return error_of([&] { call.run({&a}, {}); }); };
  EXPECT_EQ(refusal({{2, 2}, {0, 1, 1}, {1}, {5}}), "no error");
  EXPECT_EQ(refusal({{2, 2}, {0, 0, 0}, {}, {}}), "no error");
  EXPECT_EQ(refusal({{2, 2}, {0, 1, 1}, {2}, {5}}),
            "f: the indices of 'a' must be columns in [0, 2), since it is f32[2, 2]; got indices[0] = 2");
  EXPECT_TRUE(refusal({{2, 2}, {0, 1, 1}, {-1}, {5}}).ends_with("got indices[0] = -1"));
  EXPECT_EQ(refusal({{2, 2}, {0, 1, 0}, {1}, {5}}),
            "f: the indptr of 'a' must start at 0, never fall, and end at its 1 entries; got indptr[2] = 0");
  EXPECT_TRUE(refusal({{2, 2}, {1, 1, 1}, {1}, {5}}).ends_with("got indptr[0] = 1"));
  EXPECT_EQ(
      refusal({{2, 2}, {0, 1}, {1}, {5}}),
      "f: the indptr of 'a' must be i64[3], since it is f32[2, 2] and its indices are i64[1]; got i64[2]");
  EXPECT_EQ(
      refusal({{2, 2}, {0, 1, 1}, {1}, {5, 6}}),
      "f: the values of 'a' must be f32[1], since it is f32[2, 2] and its indices are i64[1]; got f32[2]");
  const Array dense({2, 2});
  EXPECT_EQ(error_of([&] { call.run({&dense}, {}); }), "f: 'a' must be csr; got dense f32[2, 2]");
  EXPECT_EQ(runs, 2);
}

TEST(Sparse, ValidatedOnceAndReused) {
  host::Context context;
  host::BoundCall call(context, load_op("f(a: csr f32[M, K]) -> ()"));
  Csr a({1, 2}, {0, 1}, {2}, {5});
  EXPECT_TRUE(error_of([&] { context.validate_sparse(a); }).ends_with("got indices[0] = 2"));
  EXPECT_EQ(a.flags, 0);
  a.columns[0] = 1;
  context.validate_sparse(a);
  a.columns[0] = 2;  // goes unseen only if the run does not look
  EXPECT_EQ(error_of([&] { call.run({&a}, {}); }), "no error");
}

TEST(Sparse, PartsAreDenseAndApartFromWhatIsWritten) {
  host::BoundCall call(host::Context(),
                       load_op("f(a: csr f32[M, K]) -> (y: f32[2])", [](const DlopCall& made) {
                         const auto* values = static_cast<const float*>(made.inputs[0]->values->data);
                         element(made.outputs[0], 0) = values[1];
                         element(made.outputs[0], 1) = values[0];
                         return DLOP_OK;
                       }));
  Csr a({1, 2}, {0, 2}, {0, 1}, {5, 6});
  call.run({&a}, {&a.value_part});
  EXPECT_EQ(a.value_part.values, (Floats{6, 5}));

  float spaced[] = {1, 0, 2};
  const Borrowed strided(spaced, {2}, {2});
  const Array y({2});
  a.values = &strided.dl;
  call.run({&a}, {&y});
  EXPECT_EQ(y.values, (Floats{2, 1}));
}

TEST(Sparse, OneNameForSeveralForms) {
  std::string ran;
  const auto noting = [&](const char* form) {
    return [&ran, form](const DlopCall&) { return ran = form, DLOP_OK; };
  };
  host::BoundCall call(host::Context(), load_ops({{"f(a: f32[M, K]) -> ()", noting("dense")},
                                                  {"f(a: csr f32[M, K]) -> ()", noting("csr")}}));
  Csr sparse({1, 1}, {0, 0}, {}, {});
  const Array dense({1, 1});
  call.run({&sparse}, {});
  EXPECT_EQ(ran, "csr");
  call.run({&dense}, {});
  EXPECT_EQ(ran, "dense");
  sparse.format = DLOP_FORMAT_ROW_SPARSE;
  EXPECT_EQ(error_of([&] { call.run({&sparse}, {}); }),
            "f: no form takes row_sparse 'a'; the forms are:\n  f(a: f32[M, K]) -> ()\n  f(a: csr f32[M, K]) "
            "-> ()");
}

TEST(Sparse, AKernelAllocatesItsOutputs) {
  host::BoundCall call(host::Context(),
                       load_op("f(k: int) -> (a: csr f32[4, k], g: row_sparse f32[9, 5])",
                               [](const DlopCall& made) {
                                 DlopOpResource* res = made.resource;
                                 const DlopStatus status = res->allocate_output(res, 0, 7, 32);
                                 return status != DLOP_OK ? status : res->allocate_output(res, 1, 2, 64);
                               }),
                       {host::attr("k", 3)});
  const Arguments none({});
  call.run(none);
  const DlopTensor& a = *call.result().outputs[0];
  const DlopTensor& g = *call.result().outputs[1];
  EXPECT_EQ(sizes_of(a.dl), (Sizes{4, 3}));
  EXPECT_EQ(sizes_of(*a.values), Sizes{7});
  EXPECT_EQ(sizes_of(*a.indptr), Sizes{5});
  EXPECT_EQ(a.indices->dtype.bits, 32);
  EXPECT_EQ(sizes_of(*g.values), (Sizes{2, 5}));
  EXPECT_EQ(g.indptr, nullptr);

  call.rebind({host::attr("k", (INT64_C(1) << 31) + 1)});
  EXPECT_EQ(error_of([&] { call.run(none); }),
            "f: 'a' is f32[4, 2147483649] with 7 entries, which needs 64-bit indices; got 32");
}

TEST(DataDependent, TheHostHoldsAKernelToItsSignature) {
  std::vector<std::pair<int, int64_t>> requests;
  host::BoundCall call(
      host::Context(), load_op("f(x: f32[N]) -> (a: f32[n <= N], b: f32[2, n])", [&](const DlopCall& made) {
        for (const auto& [output, count] : requests) {
          if (const DlopStatus status = made.resource->allocate_output(made.resource, output, count, 0))
            return status;
        }
        return DlopStatus{DLOP_OK};
      }));
  const Array x({3});
  const Arguments arguments({&x});
  const auto outcome = [&](const decltype(requests)& made) {
    requests = made;
    return error_of([&] { call.run(arguments); });
  };
  for (const int64_t count : {2, 0, 3}) {
    EXPECT_EQ(outcome({{0, count}, {1, count}}), "no error");
    EXPECT_EQ(sizes_of(call.result().outputs[1]->dl), (Sizes{2, count}));
  }
  EXPECT_EQ(outcome({{0, 4}}), "f: its kernel must give 'a' a size of at most 3; got 4");
  EXPECT_EQ(outcome({{0, 1}, {1, 2}}), "f: its kernel must give 'b' the size 1, as it gave 'a'; got 2");
  EXPECT_EQ(outcome({{0, 1}, {0, 1}}), "f: its kernel allocated 'a' twice");
  EXPECT_EQ(outcome({{0, 1}}), "f: its kernel did not allocate the output 'b'");
  EXPECT_EQ(error_of([&] { call.run({&x}, {&x}); }),
            "f: the output 'a' cannot be given, since only the kernel knows its size");
}

}  // namespace
