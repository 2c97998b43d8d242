
/* Define SURESTEP_POLICY as another name, to put several policies in one program. */
#ifndef SURESTEP_POLICY
#define SURESTEP_POLICY surestep_policy
#endif

#ifdef __cplusplus
extern "C"
#endif
/* Fills `action` with the most likely action for a raw observation. It keeps no state.
 * `mask` is NULL, or has SURESTEP_MASK_SIZE entries: not 0 for each option that is allowed.
 * Returns 0; or 1 if the observation is not finite or not of its space, or the mask allows nothing. */
int SURESTEP_POLICY(const double *observation, const unsigned char *mask, double *action);

static double policy_clip(double x, double low, double high) {
    return x < low ? low : x > high ? high : x;
}

/* Returns tanh(x), from Lambert's continued fraction at x / 4 and the doubling formula, twice. */
static float policy_tanh(float x) {
    double t = policy_clip(x, -10, 10) / 4, s = t * t;
    t *= (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + s * 28)));
    t = 2 * t / (1 + t * t);
    return (float)(2 * t / (1 + t * t));
}

static float policy_activate(float x) {
#if defined(POLICY_RELU)
    return x > 0 ? x : 0;
#elif defined(POLICY_SOFTSIGN)
    return x / (1 + (x < 0 ? -x : x));
#else
    return policy_tanh(x);
#endif
}

#ifdef POLICY_LAYER_NORM_EPSILON
/* Brings a layer's sums to mean 0 and variance 1. The square root is by Heron's method. */
static void policy_normalize(float *sums, int width) {
    double mean = 0, variance = POLICY_LAYER_NORM_EPSILON, root, last;
    int i;
    for (i = 0; i < width; i++) mean += (double)sums[i] / width;
    for (i = 0; i < width; i++) variance += (sums[i] - mean) * (sums[i] - mean) / width;
    root = variance + 1;
    do {
        last = root;
        root = (last + variance / last) / 2;
    } while (root < last * (1 - 1e-12));
    for (i = 0; i < width; i++) sums[i] = (float)((sums[i] - mean) / root);
}
#endif

/* Fills `inputs` with the one-hot encoded and normalised observation. Returns 1 if it is invalid. */
static int policy_read(const double *observation, float *inputs) {
    int i, width = 0;
    for (i = 0; i < SURESTEP_OBSERVATION_SIZE; i++) {
        const long long start = policy_observed[2 * i], count = policy_observed[2 * i + 1];
        long long option, hits = 0;
        if (!(observation[i] > -3.4e38 && observation[i] < 3.4e38)) return 1;
        if (!count) inputs[width++] = (float)observation[i];
        for (option = start; option < start + count; option++) {
            hits += observation[i] == (double)option;
            inputs[width++] = observation[i] == (double)option ? 1.0f : 0.0f;
        }
        if (count && !hits) return 1;
    }
    for (i = 0; i < width; i++) {
        const float *entry = policy_statistics + 4 * i; /* mean, inverse std, low, high */
        inputs[i] = (float)policy_clip((inputs[i] - entry[0]) * entry[1], entry[2], entry[3]);
    }
    return 0;
}

int SURESTEP_POLICY(const double *observation, const unsigned char *mask, double *action) {
    float values[2][POLICY_WIDEST] = {{0}};
    const float *weight = policy_weights, *outputs = values[POLICY_LAYERS % 2];
#ifdef POLICY_SKIPS
    const float *skip = policy_skips;
#endif
    int layer, i, j, option = 0;
    if (policy_read(observation, values[0])) return 1;
    for (layer = 0; layer < POLICY_LAYERS; layer++) {
        float *sums = values[1 - layer % 2];
        for (i = 0; i < policy_widths[layer + 1]; i++) {
            double sum = *weight++; /* a unit's bias comes before its weights */
            for (j = 0; j < policy_widths[layer]; j++) sum += (double)*weight++ * values[layer % 2][j];
            sums[i] = (float)sum;
        }
        if (layer + 1 == POLICY_LAYERS) break;
#ifdef POLICY_LAYER_NORM_EPSILON
        policy_normalize(sums, policy_widths[layer + 1]);
#endif
        for (i = 0; i < policy_widths[layer + 1]; i++) sums[i] = policy_activate(sums[i]);
#ifdef POLICY_SKIPS
        for (i = 0; layer && i < policy_widths[layer] && i < policy_widths[layer + 1]; i++)
            sums[i] += *skip++ * values[layer % 2][i];
#endif
    }
    for (i = 0; i < POLICY_DISCRETE_SIZE; i++) {
        int best = -1;
        for (j = 0; j < policy_discrete[2 * i + 1]; j++)
            if ((!mask || mask[option + j]) && (best < 0 || outputs[option + j] > outputs[option + best]))
                best = j;
        if (best < 0) return 1;
        action[policy_places[i]] = (double)(policy_discrete[2 * i] + best);
        option += j;
    }
    for (i = 0; i < SURESTEP_ACTION_SIZE - POLICY_DISCRETE_SIZE; i++) {
        const double *entry = policy_continuous + 5 * i; /* centre, scale, low, high, whether it is an integer */
        double x = POLICY_SQUASHES ? policy_tanh(outputs[option + i]) : outputs[option + i];
        x = policy_clip(entry[0] + entry[1] * x, entry[2], entry[3]);
        action[policy_places[POLICY_DISCRETE_SIZE + i]] = entry[4] > 0 ? (double)(long long)(x + (x < 0 ? -0.5 : 0.5)) : x;
    }
    return 0;
}
