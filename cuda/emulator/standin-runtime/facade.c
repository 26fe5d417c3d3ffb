/* libcudart.so.12 or libcudart.so.13: a name and a symbol version for programs to find, in front of the
   library that has the functions. rustc writes a cdylib's version script itself, and GNU ld takes no second. */
int cudaRuntimeGetVersion(int *version) {
    if (!version) return 1;
    *version = MAJOR * 1000;
    return 0;
}
