/* libcudart.so.12 or libcudart.so.13: a name and a symbol version for programs to find, in front of the
   library that has the functions. rustc writes a cdylib's version script itself, and GNU ld takes no second. */
int cudaRuntimeGetVersion(int *version) {
    if (!version) return 1;
    *version = MAJOR * 1000;
    return 0;
}

/* CUDA 13 gave this function the arguments of its second form. */
int cudaGraphAddDependencies_v2(void *graph, void *from, void *to, void *data, unsigned long count);
#if MAJOR >= 13
int cudaGraphAddDependencies(void *graph, void *from, void *to, void *data, unsigned long count) {
    return cudaGraphAddDependencies_v2(graph, from, to, data, count);
}
#else
int cudaGraphAddDependencies(void *graph, void *from, void *to, unsigned long count) {
    return cudaGraphAddDependencies_v2(graph, from, to, 0, count);
}
#endif

/* CUDA 13 dropped the argument that names the copy that failed. The attributes only allow more overlap. */
#if MAJOR >= 13
#define FAILED
#else
#define FAILED void *failed,
#endif
#define BATCH(form) \
    int rewarpMemcpyBatchAsync##form(void *to, void *from, void *sizes, unsigned long count, void *stream); \
    int cudaMemcpyBatchAsync##form(void *to, void *from, void *sizes, unsigned long count, void *attributes, \
                                   void *firsts, unsigned long attribute_count, FAILED void *stream) { \
        return rewarpMemcpyBatchAsync##form(to, from, sizes, count, stream); \
    }
BATCH()
BATCH(_ptsz)

/* CUDA 12 names a device, or -1 for the host. Its second forms name a location, as all of CUDA 13's do. */
typedef struct { int kind, id; } location;
int rewarpMemAdvise(void *address, unsigned long size, int advice, location to);
#if MAJOR >= 13
#define SECOND(name, form) name##form
#define FIRST_PREFETCH(form)
#else
#define SECOND(name, form) name##_v2##form
static location of_device(int device) { return (location){device < 0 ? 2 : 1, device}; }
int cudaMemAdvise(void *address, unsigned long size, int advice, int device) {
    return rewarpMemAdvise(address, size, advice, of_device(device));
}
#define FIRST_PREFETCH(form) \
    int cudaMemPrefetchAsync##form(void *address, unsigned long size, int device, void *stream) { \
        return rewarpMemPrefetchAsync##form(address, size, of_device(device), stream); \
    }
#endif
int SECOND(cudaMemAdvise, )(void *address, unsigned long size, int advice, location to) {
    return rewarpMemAdvise(address, size, advice, to);
}
#define PREFETCH(form) \
    int rewarpMemPrefetchAsync##form(void *address, unsigned long size, location to, void *stream); \
    FIRST_PREFETCH(form) \
    int SECOND(cudaMemPrefetchAsync, form)(void *address, unsigned long size, location to, int flags, void *stream) { \
        return rewarpMemPrefetchAsync##form(address, size, to, stream); \
    }
PREFETCH()
PREFETCH(_ptsz)
