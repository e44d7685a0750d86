// Preloaded into a launch script. Before a shell or tee empties a file, it is copied to its own
// path under the folder KEPT. If that fails, the file is not opened.

#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int redirects(void) {
  const char *name = program_invocation_short_name;
  size_t length = strlen(name);
  return !strcmp(name, "tee") || (length > 1 && !strcmp(name + length - 2, "sh"));
}

static int copy(const char *source, char *target) {
  for (char *slash = target + sizeof KEPT - 1; slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    mkdir(target, 0700);
    *slash = '/';
  }
  // It gets its name once it is whole. The first copy of a file stays.
  char draft[] = KEPT ".XXXXXX", block[1 << 16];
  int from = openat(AT_FDCWD, source, O_RDONLY), to = mkstemp(draft);
  ssize_t size;
  while ((size = read(from, block, sizeof block)) > 0 && write(to, block, size) == size) {
  }
  close(from);
  struct stat file;
  int failed = stat(source, &file) || futimens(to, (struct timespec[]){file.st_atim, file.st_mtim});
  failed = close(to) || failed || size || (access(target, F_OK) && rename(draft, target));
  unlink(draft);
  return failed;
}

static int cannot_keep(const char *path) {
  struct stat file;
  char target[sizeof KEPT + PATH_MAX] = KEPT, *source = target + sizeof KEPT - 1;
  if (!redirects() || stat(path, &file) || !S_ISREG(file.st_mode) || !file.st_size ||
      !realpath(path, source) || !strncmp(source, "/sys/", 5)) {
    return 0;
  }
  if (!access(target, F_OK) || !copy(source, target)) {
    return 0;
  }
  dprintf(2, "npu-adapter: cannot keep a copy of %s. Move it, or make room in TMPDIR.\n", path);
  return 1;
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
  va_end(rest);
  return flags & O_TRUNC && cannot_keep(path) ? -1 : openat(AT_FDCWD, path, flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

FILE *fopen(const char *path, const char *mode) {
  return *mode == 'w' && cannot_keep(path) ? NULL : fopen64(path, mode);
}
