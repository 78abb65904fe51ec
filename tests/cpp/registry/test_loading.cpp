#include <elf.h>
#include <gtest/gtest.h>

#include <fstream>

#include "array.h"
#include "script.h"

namespace {

namespace fs = std::filesystem;

std::string bytes_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string refusal_of_file(const std::string& bytes) {
  const fs::path path = scratch_path("bad.so");
  std::ofstream(path, std::ios::binary) << bytes;
  const std::string message = error_of([&] { host::load(path); });
  fs::remove(path);
  return message.substr(message.find("': ") + 3);
}

DlopStatus define_library(DlopRegistrar* registrar, const char* name, uint32_t abi = 1) {
  const DlopLibraryDef library{.struct_size = sizeof library, .abi_needed = abi, .name = name};
  return registrar->define_library(registrar, &library);
}

TEST(Loading, FilesThatAreNoPlugin) {
  EXPECT_EQ(error_of([] { host::load("/no/such.so"); }),
            "cannot load '/no/such.so': No such file or directory");
  EXPECT_EQ(error_of([] { host::load("/"); }), "cannot load '/': it is a folder, not a plugin");
  EXPECT_TRUE(error_of([] {
                host::load(HOST_LIBRARY);
              }).ends_with("it is not a dlop plugin: it does not export dlop_plugin_entry"));
  EXPECT_EQ(refusal_of_file(""), "it is empty, so it is not a plugin");
  EXPECT_EQ(refusal_of_file("int main() {}"),
            "it is not a shared library (no ELF header); `dlop build` compiles source into one");

  std::string foreign = bytes_of(BASICS_PLUGIN);
  foreign[offsetof(Elf64_Ehdr, e_machine)] = static_cast<char>(EM_RISCV);
  EXPECT_TRUE(refusal_of_file(foreign).starts_with(
      "it was built for another architecture: RISC-V, while this machine is "));
}

TEST(Loading, EveryTruncationIsRefused) {
  const std::string whole = bytes_of(BASICS_PLUGIN);
  for (size_t size = 1; size < whole.size(); size += 1 + size / 16) {
    EXPECT_TRUE(refusal_of_file(whole.substr(0, size)).starts_with("it is truncated")) << size;
  }
}

TEST(Loading, ABareNameIsAFileInTheWorkingFolder) {
  const fs::path before = fs::current_path();
  fs::rename(new_plugin_file(), scratch_path("my plugé.so"));
  fs::current_path(scratch_path(""));
  EXPECT_EQ(load_entry(entry_of({}), "my plugé.so").path, scratch_path("my plugé.so"));
  fs::current_path(before);
}

TEST(Loading, ARepeatIsHarmlessAndARivalIsRefused) {
  const fs::path first = new_plugin_file();
  const fs::path rival = new_plugin_file();
  const DlopLibrary& library = load_entry(entry_of({{"f() -> ()"}}, "contested"), first);
  fs::create_symlink(first, scratch_path("link.so"));
  EXPECT_EQ(&host::load(first), &library);
  EXPECT_EQ(&host::load(scratch_path("link.so")), &library);

  const Entry other = entry_of({{"f() -> ()"}, {"g() -> ()"}}, "contested");
  EXPECT_EQ(error_of([&] { load_entry(other, rival); }),
            "cannot load '" + rival.string() + "': it defines the library 'contested', which '" +
                first.string() + "' has already defined");
  EXPECT_EQ(&host::find_op("contested.f"), library.ops[0]);
  EXPECT_EQ(error_of([] { host::find_op("contested.g"); }),
            "the library 'contested' has no op \"g\"; it has: f");

  const DlopLibrary& successor = load_entry(other, rival, DLOP_LOAD_REPLACE);
  EXPECT_EQ(&host::find_op("contested.g"), successor.ops[1]);
  EXPECT_EQ(&host::find_op(library, "f"), library.ops[0]);
}

TEST(Loading, ANewFileAtAnOldPathGivesItsOwnCode) {
  const fs::path path = new_plugin_file();
  for (const char* op : {"one", "two", "three"}) {
    EXPECT_STREQ(load_entry(entry_of({{op + std::string("() -> ()")}}, "rebuilt"), path).ops[0]->name, op);
    fs::rename(new_plugin_file(), path);
  }
  fs::remove(path);
  fs::copy_file(BASICS_PLUGIN, path);
  EXPECT_STREQ(host::load(path, DLOP_LOAD_REPLACE).name, "basics");

  std::ofstream(path, std::ios::app) << "more";
  EXPECT_NE(error_of([&] { host::load(path); }).find("it was written to after this process loaded it"),
            std::string::npos);
}

TEST(Loading, AFailedLoadRegistersNothing) {
  const fs::path path = new_plugin_file();
  EXPECT_NE(error_of([&] { load_entry(entry_of({{"f() -> ()"}, {"g("}}, "halfway"), path); }), "no error");
  EXPECT_EQ(error_of([] { host::find_op("halfway.f"); }),
            "cannot find \"halfway.f\": no library \"halfway\" is loaded");
  EXPECT_EQ(load_entry(entry_of({{"f() -> ()"}}, "halfway"), path).num_ops, 1);
}

TEST(Loading, FaultyEntries) {
  EXPECT_EQ(load_error_of([](DlopRegistrar*) { return DLOP_OK; }), "its entry defined no library");
  EXPECT_EQ(load_error_of([](DlopRegistrar*) { return 77; }),
            "its entry failed with status 77, and gave no reason");
  EXPECT_EQ(load_error_of([](DlopRegistrar* r) { return r->fail(r, DLOP_FAILED, "no licence"); }),
            "no licence");
  EXPECT_EQ(load_error_of([](DlopRegistrar* r) { return define_library(r, "a.b"); }),
            "its library's name must be an ASCII identifier; got \"a.b\"");
  EXPECT_EQ(load_error_of([](DlopRegistrar* r) { return define_library(r, "future", 2) * 0; }),
            "it needs ABI version 2, but this dlop has version 1; install a newer dlop");
  EXPECT_EQ(load_error_of(entry_of({{"f(x: f32[]) -> (y: f32[])", nullptr}})), "f: it has no kernel");
  EXPECT_EQ(load_error_of(entry_of({{.signature = "f() -> ()", .extra = {.draws = -1}}})),
            "f: its draws must be 0 to 65536; got -1");
  EXPECT_EQ(load_error_of(entry_of({{"f(x: f32[N]) -> ()"}, {"f(x: f64[N]) -> ()"}})),
            "f: it is defined twice; forms of one op must differ in which inputs are sparse");
  EXPECT_TRUE(load_error_of(entry_of({{"f(x: f32[N]) -> ()"}, {"f(z: csr f32[N, N]) -> ()"}}))
                  .starts_with("f: its forms must have the same inputs, outputs and attributes"));
}

TEST(Loading, StructsFromOtherVersionsOfTheHeader) {
  struct LongerKernel : DlopKernel {
    int64_t from_the_future = 0;
  };
  struct LongerOp : DlopOpDef {
    int64_t from_the_future = 0;
  };
  const DlopLibrary& library = load_entry([](DlopRegistrar* registrar) {
    const auto compute = [](const DlopCall* call) {
      return call->resource->fail(call->resource, DLOP_FAILED, "it ran");
    };
    const LongerKernel kernels[] = {{{sizeof(LongerKernel), kDLCUDA, compute}},
                                    {{sizeof(LongerKernel), kDLCPU, compute}}};
    const LongerOp longer{{sizeof(LongerOp), "longer() -> ()", nullptr, kernels, 2}};
    // Its backward lies past its size, so is not read.
    const DlopOpDef shorter{
        offsetof(DlopOpDef, backward), "shorter() -> ()", nullptr, kernels, 2, 0, "unread"};
    return define_library(registrar, "versions") | registrar->define_op(registrar, &longer) |
           registrar->define_op(registrar, &shorter);
  });
  for (const std::string name : {"longer", "shorter"}) {
    EXPECT_EQ(error_of([&] { host::BoundCall(host::Context(), host::find_op(library, name)).run({}, {}); }),
              name + ": it ran");
  }
}

TEST(Loading, ExtensionsAreKept) {
  static const int data = 5;
  std::string name = "some.extension";
  const DlopExtension extension{name.c_str(), 3, &data};
  const DlopOp& op =
      load_ops({{.signature = "f() -> ()", .extra = {.num_extensions = 1, .extensions = &extension}}});
  name[0] = 'x';
  ASSERT_EQ(op.num_extensions, 1);
  EXPECT_STREQ(op.extensions[0].name, "some.extension");
  EXPECT_EQ(op.extensions[0].data, &data);
}

}  // namespace
