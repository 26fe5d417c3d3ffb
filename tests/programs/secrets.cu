// Spreads the value of API_TOKEN over its memory and its output, and sets a secret of its own: secrets FILE [ARG...].
#include <sys/mman.h>
#include <unistd.h>

#include <cwchar>

#include "modes.h"

constexpr size_t kPiece = 64 << 10;
char *volatile copy, *volatile freed;
wchar_t wide[128];
int steps;

int main(int, char **given) {
    const char *token = getenv("API_TOKEN");
    const size_t len = strlen(token);

    // As a program that reads a .env file does.
    static char later[128];
    FILE *file = fopen(given[1], "r");
    REQUIRE(file && fscanf(file, "%127s", later) == 1);
    setenv("DB_PASSWORD", later, 1);

    // A checkpoint is stored in pieces. The token lies across their edges at every offset, and once across two mappings.
    char *area = (char *)mmap(nullptr, (len + 2) * kPiece, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *edge = area + (-(size_t)area & (kPiece - 1));
    for (size_t offset = 1; offset < len; ++offset) memcpy(edge + offset * kPiece - offset, token, len);
    CHECK(mprotect(edge + 9 * kPiece, kPiece, PROT_READ));
    copy = strdup(token);
    free(freed = strdup(token));
    for (size_t i = 0; i < len; ++i) wide[i] = token[i];

    unsigned *values = zeroed();
    printf("token %s, password %s\n", token, later), fflush(stdout);
    for (size_t i = 0; i < len; ++i) {
        REQUIRE(write(2, token + i, 1) == 1);
        mix<<<1, kCount>>>(values, values, steps++);
    }
    printf("it ends in %.3s", token);
    return cudaDeviceSynchronize();
}
