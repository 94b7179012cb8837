// Before glibc 2.41, adding an environment variable frees the old list of them, and a thread that is in `getenv` then
// dies of a segfault. A PaddleFormers job adds two in its first step (TRAINER_GLOBAL_STEP, and one of OpenMP's), while
// its tokenizer reads TOKENIZERS_PARALLELISM on the loader's thread. This `setenv` leaves the old list where it is.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" int setenv(const char* name, const char* value, int overwrite) {
  const bool is_valid = name && *name && !std::strchr(name, '=');
  if (!is_valid || std::getenv(name))  // glibc then refuses it, or changes one entry in place.
    return reinterpret_cast<decltype(&setenv)>(dlsym(RTLD_NEXT, "setenv"))(name, value, overwrite);

  size_t count = 0;
  while (environ && environ[count]) ++count;
  auto longer = static_cast<char**>(std::calloc(count + 2, sizeof(char*)));
  if (!longer || asprintf(&longer[count], "%s=%s", name, value) < 0) return -1;
  std::memcpy(longer, environ, count * sizeof(char*));
  __atomic_store_n(&environ, longer, __ATOMIC_RELEASE);
  return 0;
}
