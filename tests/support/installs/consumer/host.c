/* host gemm_relu.so: prints relu(a @ b) for two small matrices. */
#include <dlop/host.h>
#include <stdio.h>
#include <stdlib.h>

static void check(DlopError* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", dlop_error_message(error));
  dlop_error_free(error);
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  DlopContext* context;
  const DlopLibrary* library;
  const DlopOp* op;
  DlopBoundCall* call;
  check(dlop_context_create(NULL, &context));
  check(dlop_load(argv[1], 0, &library));
  check(dlop_find_op(library, "gemm_relu", &op));
  check(dlop_bind(context, op, NULL, 0, &call));

  float data[3][4] = {{1, 2, 3, 4}, {1, -3, 2, 1.5F}, {0}};
  int64_t shape[] = {2, 2};
  DlopTensor tensors[3];
  for (int i = 0; i < 3; ++i) {
    const DLTensor matrix = {
        .data = data[i], .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
    tensors[i] = (DlopTensor){.struct_size = sizeof(DlopTensor), .dl = matrix};
  }
  const DlopTensor *inputs[] = {&tensors[0], &tensors[1]}, *outputs[] = {&tensors[2]};
  const DlopArguments arguments = {.struct_size = sizeof arguments,
                                   .inputs = inputs,
                                   .outputs = outputs,
                                   .num_inputs = 2,
                                   .num_outputs = 1};
  check(dlop_run(call, &arguments));
  printf("y = %g %g %g %g\n", data[2][0], data[2][1], data[2][2], data[2][3]);
  dlop_bound_call_free(call);
  dlop_context_free(context);
  return 0;
}
