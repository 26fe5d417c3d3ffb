// The square root of a negative double, which machine code computes with a routine of many arguments.
// Symptom: a NaN in `k`, which nothing reads.
// Truth (model-labelled): root#0 takes sqrt(-0.077) at line 6.
// set#0 stored that number at line 5.
__global__ void set(double *t) { t[0] = t[1] - 0.077; }
__global__ void root(const double *t, double *k) { k[0] = sqrt(t[0]); }
int main() {
    double *t, *k;
    cudaMalloc(&t, 16), cudaMalloc(&k, 8), cudaMemset(t, 0, 16);
    set<<<1, 1>>>(t), root<<<1, 1>>>(t, k);
    cudaDeviceSynchronize();
}
