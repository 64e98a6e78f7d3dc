/* Detects CPU features at run time. It must be compiled for the baseline processor. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* See `CpuFeature` in `cpu_features.py`. A list of them ends with one that has no name. */
typedef struct {
  const char *name;
  uint32_t leaf, subleaf, word, mask, minimum, xcr0;
} Feature;

#if defined(__x86_64__)
#include <cpuid.h>

/* XCR0: the registers that the system has enabled. Others cannot be used, even if present. */
static uint32_t enabled_registers(void) {
  uint32_t eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE)) return 0;
  __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return eax;
}

static bool has(const Feature *feature) {
  uint32_t words[4] = {0};
  __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3);
  return (words[feature->word] & feature->mask) >= feature->minimum &&
         (enabled_registers() & feature->xcr0) == feature->xcr0;
}
#else
#include <sys/auxv.h>

static bool has(const Feature *feature) {
  return getauxval(feature->word ? AT_HWCAP2 : AT_HWCAP) & feature->mask;
}
#endif

/* Lists in `names` those of `features` that this processor lacks. False if there are none. */
static bool find_missing_features(const Feature *features, char *names, size_t capacity) {
  *names = 0;
  for (; features->name; features++) {
    size_t used = strlen(names);
    if (has(features)) continue;
    snprintf(names + used, capacity - used, "%s%s", used ? ", " : "", features->name);
  }
  return *names;
}
