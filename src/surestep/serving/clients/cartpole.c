/* A cart-pole that owns its loop (Barto, Sutton and Anderson 1983), with CartPole-v1's numbers.
 *
 *     cc -O2 cartpole.c -o cartpole -lm
 *     surestep serve --launch ./cartpole --copies 2 --steps 100k
 */
#include "surestep.h"

#include <math.h>

enum { POSITION, SPEED, ANGLE, SPIN, MAX_STEPS = 500 };
static const double GRAVITY = 9.8, MASS = 1.1, POLE_MASS = 0.1, HALF_POLE = 0.5, FORCE = 10;
static const double DT = 0.02, MAX_POSITION = 2.4, MAX_ANGLE = 0.20943951;

static void advance(double state[4], double force) {
    double sine = sin(state[ANGLE]), cosine = cos(state[ANGLE]);
    double push = (force + POLE_MASS * HALF_POLE * state[SPIN] * state[SPIN] * sine) / MASS;
    double inertia = HALF_POLE * (4.0 / 3 - POLE_MASS * cosine * cosine / MASS);
    double turn = (GRAVITY * sine - cosine * push) / inertia;
    state[POSITION] += DT * state[SPEED];
    state[SPEED] += DT * (push - POLE_MASS * HALF_POLE * turn * cosine / MASS);
    state[ANGLE] += DT * state[SPIN];
    state[SPIN] += DT * turn;
}

int main(void) {
    const char *seed = getenv("SURESTEP_SEED");
    srand(seed ? (unsigned)atoi(seed) : (unsigned)getpid());

    surestep *server = surestep_connect(NULL, NULL);
    int policy = surestep_declare(server, NULL, "{\"box\": 4}", "{\"discrete\": 2}");
    while (surestep_running(server)) {
        double state[4], action = 0;
        int has_fallen = 0;
        for (int i = 0; i < 4; i++) state[i] = 0.1 * rand() / RAND_MAX - 0.05;
        for (int step = 0; step < MAX_STEPS && !has_fallen; step++) {
            /* An episode's first reward is ignored. */
            if (!surestep_act(server, policy, 0, state, 1, &action)) break;
            advance(state, action > 0 ? FORCE : -FORCE);
            has_fallen = fabs(state[POSITION]) > MAX_POSITION || fabs(state[ANGLE]) > MAX_ANGLE;
        }
        surestep_report(server, policy, 0, "distance", fabs(state[POSITION]));
        surestep_end(server, policy, 0, state, 1, !has_fallen);
    }
    return surestep_close(server);
}
