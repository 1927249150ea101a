/* Sums each 2x2 window of a 3x3 image, on the daemon that CONVD_URL names. */
#include <convd.h>
#include <stdio.h>

int main(void)
{
    float x[] = {1, 2, 3, 4, 5, 6, 7, 8, 9}, w[] = {1, 1, 1, 1};
    struct convd_job job = {.a = CONVD_ARRAY(CONVD_F32, x, 1, 1, 3, 3),
                            .b = CONVD_ARRAY(CONVD_F32, w, 1, 1, 2, 2)};
    convd_client *client;
    struct convd_result result;
    if (convd_connect(NULL, &client) || convd_run(client, &job, &result)) {
        fprintf(stderr, "%s\n", convd_message());
        return 1;
    }
    const float *y = result.array.data;
    printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
    convd_free(result.array.data);
    convd_close(client);
}
