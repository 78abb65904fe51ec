"""`dlop check` and `dlop bench` as a shell runs them, and the test that CMake registers."""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from toolchain import NATIVE, PLUGINS, ROOT, run

from dlop._checking.program import PROGRAM


def test_a_sound_plugin_passes(dlop_command, basics):
    status, out, err = dlop_command("check", basics.__file__, "--quick")
    assert (status, err) == (0, "")
    assert re.findall(r"^ok   (\w+) \(\d+ calls\)$", out, re.MULTILINE) == [op.__name__ for op in basics]
    assert out.endswith("basics: 4 ops, 0 findings\n")


def test_the_backward_of_a_wrong_gradient_is_not_ok(dlop_command, faulty):
    status, out, _ = dlop_command("check", faulty("wrong-gradient"), "factor", "factor_backward")
    assert status == 1
    assert out.endswith(
        "FAIL factor_backward\n    why:    it is part of the wrong-gradient finding of factor\n"
        "left out, to save time: the longest dimensions, past 6143 entries\n"
        "faulty: 2 ops, 1 finding\n"
    )


def test_a_finding_replays_in_a_shell_from_any_path(dlop_command, faulty, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(faulty("false-reuse"), "-l'été $HOME.so")
    status, out, _ = dlop_command("check", "./-l'été $HOME.so")
    assert status == 1
    assert out.startswith("FAIL reverse: false-reuse\n    what:   with 'y' in the buffer of 'x', ")
    assert "\n    call:   x: f32[2]\n    replay: dlop check " in out
    again = subprocess.run(["sh", "-c", re.search(r"replay: (.*)", out)[1]], capture_output=True, text=True)
    assert (again.returncode, again.stdout) == (1, re.sub("left out.*\n", "", out))


def test_a_terminal_shows_progress_and_is_left_clean(basics):
    ours, theirs = os.openpty()
    command = [PROGRAM, basics.__file__, "square", "--quick"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env={"TERM": "xterm"}) as program:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while more := os.read(ours, 4096):
                shown += more
        assert program.stdout.read().startswith(b"ok   square (")
    os.close(ours)
    assert re.match(rb"\rop 1 of 1, square: calls", shown)
    assert shown.endswith(b"\r\x1b[K") and b"\n" not in shown


def test_the_report_says_what_was_left_out(check, own):
    plugin = own(
        """
        #include <math.h>
        static DlopStatus slow(const DlopCall* call) {
          for (int64_t i = 0; i < count(call->inputs[0]); ++i) {
            *output(call, 0) = 0;
            for (int repeat = 0; repeat < 20; ++repeat) *output(call, 0) += sinf(input(call, 0)[i]);
          }
          return count(call->inputs[0]) > 0 ? DLOP_OK : (*output(call, 0) = 0);
        }
        static DlopStatus narrow(const DlopCall* call) {
          const int64_t* shape = call->inputs[0]->dl.shape;
          return shape[0] == 24575 && shape[1] > 1 ? DLOP_FAILED : copy(call);
        }
        PLUGIN({"slow(x: f32[N]) -> (y: f32[])", slow},
               {"narrow(x: f32[M, N]) -> (y: f32[M, N]) where N <= 2", narrow})
    """,
        "-lm",
    )
    assert check(plugin, "slow").left_out == [
        "most long dimensions and extreme values",
        "calls of over 2^31 elements",
    ]
    usual = check(plugin, "slow", quick=False)
    assert usual.left_out == ["the longest dimensions, past 6143 entries"]
    assert "calls of over 2^31 elements" in usual.ops[0].left_out
    thorough = check(plugin, "narrow", "--thorough", quick=False)
    assert (thorough.left_out, [finding.kind for finding in thorough.findings]) == ([], ["failure"])


def test_what_a_plugin_prints_stays_out_of_the_json(check, own):
    plugin = own(r"""
        #include <stdio.h>
        static DlopStatus talks(const DlopCall* call) { puts("{"); return copy(call); }
        static DlopStatus dies(const DlopCall* call) { fputs("\"\xff\x1b é\\", stderr); __builtin_trap(); }
        PLUGIN({"talks(x: f32[N]) -> (y: f32[N])", talks},
               {"dies(x: f32[], s: str = \"a\\\"'\") -> (y: f32[])", dies})
    """)
    (finding,) = check(plugin).findings
    assert finding.message.endswith('It last printed:\n"\ufffd\ufffd é\\')
    assert check(plugin, "dies", "--call", finding.call).findings[0].call == r'''x: f32[], s = "a\"'"'''


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(own, tmp_path, ending):
    # Each process that the plugin starts holds the pipe open.
    os.mkfifo(tmp_path / "pipe")
    plugin = own(f"""
        #include <fcntl.h>
        #include <unistd.h>
        static DlopStatus spawns(const DlopCall* call) {{
          const int pipe = open("{tmp_path}/pipe", O_WRONLY);
          if (fork() == 0) sleep(60), _exit(0);
          write(pipe, "!", 1);
          return sleep({60 if ending else 0}), close(pipe);
        }}
        PLUGIN({{"spawns() -> ()", spawns}})
    """)
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with subprocess.Popen(["dlop", "check", plugin, "spawns", "--call", "", "--timeout", "40"]) as command:
        assert select.select([pipe], [], [], 30)[0]
        assert os.read(pipe, 1) == b"!"
        if ending:
            command.send_signal(ending)
        assert command.wait() == (-ending if ending else 0)
    while (ready := select.select([pipe], [], [], 15)[0]) and os.read(pipe, 4096):
        pass
    os.close(pipe)
    assert ready


def plugin_that_needs(version, own, folder):
    (folder / "versions.map").write_text(f"{version} {{ global: fresh; }};")
    flags = [f"-Wl,--version-script={folder}/versions.map", "-nostdlib"]
    runtime = own("int fresh(void) { return 0; }", *flags, name="libfresh.so")
    code = """int fresh(void);
        static DlopStatus f(const DlopCall* call) { return fresh(); }
        PLUGIN({"f() -> ()", f})"""
    return own(code, runtime)


def test_the_default_policy_is_manylinux_2_35(check, own, tmp_path):
    for version, findings in [("2.35", []), ("2.36", ["newer-library"]), ("2.4", [])]:
        report = check(plugin_that_needs(f"GLIBC_{version}", own, tmp_path))
        assert [finding.kind for finding in report.findings] == findings


@pytest.mark.parametrize(
    ("policy", "allowed", "newer"),
    [("2_28", "GLIBCXX_3.4.24", "GLIBCXX_3.4.25"), ("2_35", "CXXABI_1.3.13", "CXXABI_1.3.14")],
)
def test_a_policy_limits_the_cpp_runtime_too(check, own, tmp_path, policy, allowed, newer):
    for version, findings in [(allowed, []), (newer, ["newer-library"])]:
        report = check(plugin_that_needs(version, own, tmp_path), "--manylinux", policy)
        assert [finding.kind for finding in report.findings] == findings


def test_other_plugins_can_be_loaded_first(check, dlop_command, own, basics, tmp_path):
    plugin = own("""
        static DlopStatus relay(const DlopCall* call) {
          const DlopArguments arguments = {sizeof arguments, call->inputs, call->outputs, 1, 1};
          return call->resource->call(call->resource, "basics.square", &arguments, NULL, 0);
        }
        PLUGIN({"relay(x: f32[N]) -> (y: f32[N])", relay})
    """)
    assert not check(plugin).passed
    assert dlop_command("check", plugin, "--with", basics.__file__, "--quick")[0] == 0
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, np.float32([3]))
    run(sys.executable, "-m", "dlop", "run", plugin, "relay", x, "--with", basics.__file__, "-o", y)
    assert np.load(y).tolist() == [9]


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["cube"], 1, "has no op"),
        (
            ["square", "--call", "x: f33[2]"],
            1,
            "cannot read the call of square at column 4: expected a dtype",
        ),
        (
            ["square", "--call", "z = 1"],
            1,
            "expected an input and ':', or an attribute, a size or a type variable",
        ),
        (["nonzero", "--call", "N = 1, N = 2"], 1, "'N' is given twice"),
        (["--call", "N = 1"], 2, "--call needs the name of an op"),
        (["--seed", "x"], 2, "--seed must be a number from 0 to 18446744073709551615; got 'x'"),
        (["--device", "../x"], 1, "cannot use the device ../x: dlop was built without it"),
    ],
)
def test_bad_arguments_get_one_message(dlop_command, basics, command, words, status, message):
    got, out, err = dlop_command(command, basics.__file__, *words)
    assert (got, out) == (status, "")
    assert err.startswith("dlop: error: ")
    assert message in err


def test_a_file_that_is_no_plugin_is_refused(dlop_command, basics, tmp_path):
    for path, message in [(tmp_path / "none.so", "No such file"), (__file__, "it is not a shared library")]:
        status, _, err = dlop_command("check", path)
        assert status == 1
        assert err.startswith(f"dlop: error: cannot check '{path}': {message}")
    assert ", 2_17, 2_24, " in dlop_command("check", basics.__file__, "--manylinux", "1")[2]


def test_a_call_that_the_signature_refuses_does_not_pass(dlop_command, basics):
    for command in ("check", "bench"):
        status, out, _ = dlop_command(command, basics.__file__, "nonzero", "--call", "x: f32[2, 2]")
        assert status == 1
        assert "no valid call could be made: 'x' must be f32[N], with 1 dimension; got f32[2, 2]" in out


@pytest.mark.parametrize(
    ("name", "op", "given", "call", "size"),
    [
        ("basics", "add", "a: f64[100, 3]", "a: f64[100, 3], b: f64[100, 3]", 3 * 2400),
        ("gemm_relu", "gemm_relu", "a: [8, 16], N = 4", "a: f32[8, 16], b: f32[16, 4]", 4 * (128 + 64 + 32)),
        (
            "sparse",
            "spmm",
            "a: csr [10, 9] stored 20, N = 2",
            "a: csr f32[10, 9] stored 20, b: f32[9, 2]",
            None,
        ),
        ("dropout", "dropout_backward", "x: bf16[64]", "grad_y: bf16[64], p = 0.5", 2 * 128),
    ],
)
def test_bench_times_the_call_that_is_given(dlop_command, plugin, name, op, given, call, size):
    status, out, _ = dlop_command(
        "bench", plugin(name).__file__, op, "--call", given, "--json", "--threads", "1"
    )
    (entry,) = json.loads(out)
    assert (status, entry["name"], entry["call"]) == (0, op, call)
    assert entry["bytes"] in (
        [size] if size else [4 * (20 + 18 + 20) + width * (20 + 11) for width in (4, 8)]
    )
    assert entry["bytes_per_second"] == pytest.approx(entry["bytes"] / entry["seconds"])
    assert entry["share_of_bandwidth"] == pytest.approx(
        entry["bytes_per_second"] / entry["memory_bytes_per_second"]
    )
    assert (entry["reference_seconds"], entry["speedup"]) == (None, None)


def test_bench_times_every_op_at_sizes_of_its_own(dlop_command, own):
    plugin = own("""
        #include <unistd.h>
        static DlopStatus slow(const DlopCall* call) { return usleep(6000), copy(call); }
        PLUGIN({"slow(x: f32[N]) -> (y: f32[N])", slow}, {"copy(x: f32[M, N]) -> (y: f32[M, N])", copy})
    """)
    status, out, _ = dlop_command("bench", plugin)
    slow, copy = (
        re.fullmatch(r"(\w+) +([\d.]+) (\w+) +[\d.]+ GB/s +\d+% of [\d.]+  (.*)", line).groups()
        for line in out.splitlines()
    )
    assert (status, slow[0], slow[2:], copy[0]) == (0, "slow", ("ms", "x: f32[4]"), "copy")
    assert float(slow[1]) >= 6
    assert re.fullmatch(r"x: f32\[(\d\d+), \1\]", copy[3])


def test_bench_takes_no_wait_between_threads_for_a_slow_op(dlop_command, own):
    plugin = own("""
        #include <unistd.h>
        static DlopStatus lag(void* context, int64_t begin, int64_t end) {
          return usleep(begin > 0 ? 6000 : 0), DLOP_OK;
        }
        static DlopStatus late(const DlopCall* call) {
          return call->resource->parallel_for(call->resource, 2, 1, lag, NULL);
        }
        PLUGIN({"late(x: f32[N]) -> (y: f32[N])", late})
    """)
    status, out, _ = dlop_command("bench", plugin, "--threads", "2", "--json")
    (entry,) = json.loads(out)
    assert (status, entry["bytes"]) == (0, 16 << 20) and entry["seconds"] >= 0.006


def test_bench_keeps_what_a_plugin_prints_out_of_the_json(dlop_command, own):
    plugin = own("""
        #include <stdio.h>
        __attribute__((constructor)) static void start(void) { puts("hello"); }
        PLUGIN({"copy(x: f32[N]) -> (y: f32[N])", copy})
    """)
    status, out, err = dlop_command("bench", plugin, "copy", "--call", "N = 4", "--json")
    assert (status, json.loads(out)[0]["bytes"], err) == (0, 32, "hello\n")


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_call_too_large_for_memory_is_refused(dlop_command, basics, command):
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 4 // 4
    status, out, _ = dlop_command(command, basics.__file__, "square", "--call", f"x: f32[{most + 1}]")
    assert status == 1
    assert f"'x' would have over {most} elements, a quarter of this machine's memory" in out


def test_bench_runs_on_a_device(dlop_command, runtime):
    words = ["uniform", "--call", "like: [100]", "--device", runtime.name, "--json"]
    status, out, _ = dlop_command("bench", runtime.plugin("dropout").__file__, *words)
    assert (status, json.loads(out)[0]["bytes"]) == (0, 800)


def test_the_program_runs_wherever_it_is_copied(faulty, tmp_path):
    for file in [PROGRAM, PROGRAM.with_name("libdlop.so.1")]:
        shutil.copy(file, tmp_path)
    assert str(tmp_path / "libdlop.so.1") in run("ldd", tmp_path / PROGRAM.name)
    assert run(tmp_path / PROGRAM.name, faulty("newer-library")).endswith("1 op, 0 findings\n")


def test_cmake_registers_a_test_for_each_plugin(tmp_path):
    faulty = PLUGINS / "faulty"
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(mine C)
        enable_testing()
        add_library(dlop::headers INTERFACE IMPORTED)
        target_include_directories(dlop::headers INTERFACE "{ROOT}/include" "{NATIVE}/include")
        add_executable(dlop::check IMPORTED)
        set_target_properties(dlop::check PROPERTIES IMPORTED_LOCATION "{PROGRAM}")
        include("{ROOT}/cmake/DlopAddPlugin.cmake")
        dlop_add_plugin(hidden "{faulty}/extra_export.c")
        dlop_add_plugin(wrong "{faulty}/false_reuse.c")
        dlop_add_plugin(old "{faulty}/newer_library.c" CHECK_OPTIONS --manylinux 2_28)
        dlop_add_plugin(spared "{faulty}/false_reuse.c" NO_CHECK)
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja")
    run("ninja", "-C", tmp_path / "build")
    out = subprocess.run(["ctest", "--test-dir", tmp_path / "build"], capture_output=True, text=True).stdout
    results = dict(re.findall(r"Test +#\d+: dlop_check\.(\w+) \.+[ *]+(\w+)", out))
    assert results == {"hidden": "Passed", "wrong": "Failed", "old": "Failed"}
    assert ".debug_line" in subprocess.check_output(["readelf", "-S", tmp_path / "build/wrong.so"], text=True)
