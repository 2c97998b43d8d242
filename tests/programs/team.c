/* Three agents of one policy. Each may take only the action of its own number. */
#include "surestep.h"

int main(void) {
    surestep *server = surestep_connect(NULL, NULL);
    int crew = surestep_declare(server, "crew", "{\"box\": 2}", "{\"discrete\": 3}");
    const int agents[3] = {0, 1, 2};
    const double seen[6] = {0.5, -2, 1.5, -3, 2.5, -4}, rewards[3] = {0.25, 0.5, 1};
    const unsigned char masks[9] = {1, 0, 0, 0, 1, 0, 0, 0, 1};
    double actions[3];
    for (int step = 0; step < 2; step++) {
        if (!surestep_act_all(server, crew, 3, agents, seen, rewards, masks, actions)) break;
        if (actions[0] != 0 || actions[1] != 1 || actions[2] != 2) return 3;
        if (surestep_size(server, crew, SURESTEP_MASK) != 3) return 3;
    }
    surestep_report(server, crew, 0, "fuel", 0.125);
    surestep_end(server, crew, 0, seen, 1, 0);
    surestep_end(server, crew, 1, seen, 1.75, 1);
    surestep_act(server, crew, 2, seen, 0, actions);
    surestep_leave(server, crew, 2);
    return surestep_close(server);
}
