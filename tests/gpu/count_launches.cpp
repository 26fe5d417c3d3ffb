// Counts a program's kernels with CUPTI. The driver loads it from CUDA_INJECTION64_PATH, and at exit it
// adds a line with the count to the file that LAUNCH_COUNT_FILE names.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cupti.h>
#include <initializer_list>

static std::atomic<long> kernels;

static void CUPTIAPI give_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *size = 4 << 20;
    *buffer = static_cast<uint8_t *>(aligned_alloc(8, *size));
    *max_records = 0;
}

static bool is_the_recorders(const CUpti_Activity *record) {
    const char *name = reinterpret_cast<const CUpti_ActivityKernel9 *>(record)->name;
    for (const char *own : {"hash_pages", "copy_pages", "move_spans", "find_nonzero", "sketch_span", "rewarp_merge", "rewarp_update"})
        if (!strcmp(name, own)) return true;
    return false;
}

static void CUPTIAPI take_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used) {
    CUpti_Activity *record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS)
        kernels += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && !is_the_recorders(record);
    free(buffer);
}

static void report() {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    if (FILE *file = fopen(getenv("LAUNCH_COUNT_FILE"), "a")) fprintf(file, "%ld\n", kernels.load()), fclose(file);
}

extern "C" int InitializeInjection() {
    cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    atexit(report);
    return 1;
}
