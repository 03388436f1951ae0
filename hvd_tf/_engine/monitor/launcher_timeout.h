#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <string>

namespace hvdtf {

// Leaves a small process behind, which ends our launcher if that has not ended in 5 s. The rank
// cannot do it, because the launcher kills the rank first. mpirun obeys only a second signal.
inline void end_launcher_after_timeout(int pid) {
  const char* script = R"(
    outlasts() { for tenth in $(seq "$1"); do kill -0 "$0" || exit; sleep 0.1; done; }
    outlasts 50; kill "$0"; outlasts 10; kill "$0"; outlasts 10; kill -9 "$0")";
  const std::string target = std::to_string(pid);
  const char* arguments[] = {"sh", "-c", script, target.c_str(), nullptr};

  // Out of the rank's process group, and holding none of the launcher's pipes.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int fd : {0, 1, 2}) posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
  posix_spawn(nullptr, "/bin/sh", &actions, &attributes, const_cast<char**>(arguments), environ);
}

}  // namespace hvdtf
