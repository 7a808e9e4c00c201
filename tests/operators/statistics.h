/* Whether counts of draws follow a distribution. */
#pragma once

#include <math.h>

#include "support/harness.h"

/* Pearson's test, with neighbouring outcomes pooled until each cell expects enough draws. The bound
 * is five deviations, by the approximation of Wilson and Hilferty. */
static inline void expect_distribution(const char *name, const int *counts,
                                       const double *probabilities, int outcomes) {
    double draws = 0;
    for (int i = 0; i < outcomes; i++) {
        draws += counts[i];
        EXPECT(probabilities[i] > 0 || counts[i] == 0, "%s: drew the impossible %d", name, i);
    }
    double statistic = 0;
    double expected = 0;
    double seen = 0;
    double left = draws;
    int freedom = -1;
    for (int i = 0; i < outcomes; i++) {
        expected += draws * probabilities[i];
        seen += counts[i];
        if ((expected >= 20 && left - expected >= 20) || i == outcomes - 1) {
            statistic += (seen - expected) * (seen - expected) / expected;
            freedom++;
            left -= expected;
            expected = seen = 0;
        }
    }
    if (freedom < 1)
        give_up("%s: %.0f draws fill only one cell", name, draws);
    const double variance = 2.0 / (9 * freedom);
    const double bound = freedom * pow(1 - variance + 5 * sqrt(variance), 3);
    EXPECT(statistic <= bound, "%s: chi-squared is %.1f at %d degrees of freedom, above %.1f", name,
           statistic, freedom, bound);
}
