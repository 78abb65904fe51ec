// Runs an ONNX model that has plugin ops, with no Python and no header of dlop's. The model takes one vector
// of f32 and gives one tensor of f32.
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 5) {
    std::cerr << "usage: run_model libdlop_onnxruntime.so PLUGIN.so MODEL.onnx NUMBER...\n";
    return 2;
  }
  const Ort::Env env;
  Ort::SessionOptions options;
  options.AddConfigEntry("dlop.plugin.0", argv[2]);
  options.RegisterCustomOpsLibrary(argv[1]);
  Ort::Session session(env, argv[3], options);

  std::vector<float> numbers;
  for (int i = 4; i < argc; ++i) numbers.push_back(std::stof(argv[i]));
  const int64_t size = argc - 4;
  const auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  Ort::IoBinding binding(session);
  binding.BindInput(session.GetInputNames().at(0).c_str(),
                    Ort::Value::CreateTensor(cpu, numbers.data(), numbers.size(), &size, 1));
  binding.BindOutput(session.GetOutputNames().at(0).c_str(), cpu);
  session.Run(Ort::RunOptions(), binding);

  const Ort::Value y = std::move(binding.GetOutputValues().at(0));
  const size_t count = y.GetTensorTypeAndShapeInfo().GetElementCount();
  for (size_t i = 0; i < count; ++i) std::cout << y.GetTensorData<float>()[i] << '\n';
} catch (const std::exception& error) {
  std::cerr << "run_model: " << error.what() << '\n';
  return 1;
}
