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
