#include "lab/eval/sandbox.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <filesystem>
#include <span>
#include <system_error>
#include <thread>
#include <vector>

#include "core/error.h"
#include "core/strings.h"

namespace pergola::lab {
namespace {

constexpr size_t max_output_bytes = 1 << 16;
constexpr int filter_descriptor = 3;
// A busy machine may give the program a small share of a core; one that sleeps uses none.
constexpr int wall_seconds_per_cpu_second = 6;

class MemoryFile {
 public:
  explicit MemoryFile(std::span<const std::byte> contents = {}) : descriptor_(memfd_create("sandbox", MFD_CLOEXEC)) {
    if (descriptor_ < 0 || pwrite(descriptor_, contents.data(), contents.size(), 0) != std::ssize(contents)) {
      fail("cannot make a file in memory: {}", std::generic_category().message(errno));
    }
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  std::string start() const {
    std::string text(max_output_bytes, 0);
    text.resize(std::max<ssize_t>(pread(descriptor_, text.data(), text.size(), 0), 0));
    return text;
  }

 private:
  int descriptor_;
};

// Limits hold for one process, and root has none on their number, so it may start no other. Nor may it take the
// kernel's memory, which the limits do not count.
std::vector<sock_filter> system_call_filter() {
#ifdef __x86_64__
  constexpr unsigned architecture = AUDIT_ARCH_X86_64;
  std::vector<unsigned> refused{SYS_fork, SYS_vfork};
#else
  constexpr unsigned architecture = AUDIT_ARCH_AARCH64;
  std::vector<unsigned> refused;
#endif
  refused.insert(refused.end(), {SYS_clone, SYS_unshare, SYS_socket, SYS_socketpair, SYS_shmget, SYS_msgget, SYS_semget,
                                 SYS_keyctl, SYS_add_key, SYS_request_key, SYS_ptrace, SYS_bpf});
  constexpr unsigned first_recent_call = 424;  // From here on are clone3, io_uring and the x32 calls.
  std::vector<sock_filter> filter{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, architecture, 1, 0),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
                                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, first_recent_call, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS)};
  for (const unsigned call : refused) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  return filter;
}

std::vector<std::string> command_line(int cpu_seconds) {
  std::vector<std::string> words;
  for (const std::string_view word :
       split("bwrap --unshare-all --die-with-parent --new-session --cap-drop ALL --ro-bind /usr /usr "
             "--ro-bind-try /lib /lib --ro-bind-try /lib64 /lib64 --remount-ro / --chdir / --seccomp 3 "
             "/usr/bin/python3 -I -S -c",
             ' ')) {
    words.emplace_back(word);
  }
  words.push_back(
      fmt::format("import resource as r, sys\n"
                  "for kind, most in (r.RLIMIT_CPU, {}), (r.RLIMIT_AS, 512 << 20), (r.RLIMIT_FSIZE, {}), "
                  "(r.RLIMIT_NOFILE, 32), (r.RLIMIT_CORE, 0):\n"
                  "    r.setrlimit(kind, (most, most))\n"
                  "exec(sys.stdin.buffer.read(), {{}})",
                  cpu_seconds, max_output_bytes));
  return words;
}

struct Ending {
  bool succeeded = false;
  std::string output;
  std::string errors;
};

Ending run(std::string_view program, int cpu_seconds) {
  const std::vector<sock_filter> rules = system_call_filter();
  const MemoryFile input(std::as_bytes(std::span(program)));
  const MemoryFile output;
  const MemoryFile errors;
  const MemoryFile filter(std::as_bytes(std::span(rules)));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int target = 0;
  for (const MemoryFile* file : {&input, &output, &errors, &filter}) {
    posix_spawn_file_actions_adddup2(&actions, file->descriptor(), target++);
  }
  // Whatever else is open, such as a connection or a file from the shell, would be a way out.
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    if (descriptor > filter_descriptor) posix_spawn_file_actions_addclose(&actions, descriptor);
  }
  std::vector<std::string> words = command_line(cpu_seconds);
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  char* const no_environment = nullptr;
  pid_t child = 0;
  const int error = posix_spawnp(&child, "bwrap", &actions, nullptr, arguments.data(), &no_environment);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail("Python tasks need bubblewrap (bwrap) for their sandbox: {}", std::generic_category().message(error));

  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::seconds(wall_seconds_per_cpu_second * cpu_seconds);
  int status = -1;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return {status == 0, output.start(), errors.start()};
}

}  // namespace

std::optional<std::string> run_sandboxed(std::string_view program, int cpu_seconds) {
  const Ending ending = run(program, cpu_seconds);
  return ending.succeeded ? std::optional(ending.output) : std::nullopt;
}

void require_sandbox() {
  const Ending ending = run("print(6 * 7)", 5);
  if (!ending.succeeded || ending.output != "42\n")
    fail("the sandbox for Python tasks does not work here: {}", trim(ending.errors));
}

}  // namespace pergola::lab
