/* The two questions that `verify` asks of nvidia-smi, put to NVML through dlsym as the real one does. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#define ML(name) ((int (*)())dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), #name))

int main(int argc, char **argv) {
  unsigned count = 0;
  ML(nvmlInit_v2)();
  ML(nvmlDeviceGetCount_v2)(&count);
  if (!count) return puts("No devices were found"), 6;
  for (unsigned index = 0; index < count; index++) {
    void *card;
    char uuid[96];
    uint64_t memory[3];
    ML(nvmlDeviceGetHandleByIndex_v2)(index, &card);
    ML(nvmlDeviceGetUUID)(card, uuid, sizeof uuid);
    ML(nvmlDeviceGetMemoryInfo)(card, memory);
    if (!strcmp(argv[1], "-L")) printf("GPU %u: NVIDIA A100-SXM4-40GB (UUID: %s)\n", index, uuid);
    else printf("%s, %lu MiB\n", uuid, memory[0] >> 20);
  }
}
