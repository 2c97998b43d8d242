// An application in smarties' manner. Each agent is to answer its state x with the action 3 x.
// Its argument is the number of agents. With MPI, the ranks hold their agents together.
#include "smarties.h"

#ifdef WITH_MPI
void play(smarties::Communicator *const comm, MPI_Comm ranks, int, char **words) {
    comm->envHasDistributedAgents();
#else
void play(smarties::Communicator *const comm, int, char **words) {
#endif
    const int agents = std::atoi(words[1]);
    comm->setNumAgents(agents);
    comm->setStateActionDims(2, 1);
    comm->setStateObservable({true, false});
    comm->setActionScales({4}, {-4}, false);
    std::vector<double> states(agents), rewards(agents);
    for (long step = 0;; step++) {
        for (int agent = 0; agent < agents; agent++) {
            const std::vector<double> state = {states[agent] = comm->getUniformRandom(-1, 1), NAN};
            if (step && step % 10 == 0) comm->sendLastState(state, rewards[agent], agent);
            if (step % 10 == 0) comm->sendInitState(state, agent);
            else comm->sendState(state, rewards[agent], agent);
        }
        for (int agent = 0; agent < agents; agent++) {
            double action = comm->recvAction(agent)[0];
#ifdef WITH_MPI
            // Only if every rank has got the action is its least value the action itself.
            MPI_Allreduce(MPI_IN_PLACE, &action, 1, MPI_DOUBLE, MPI_MIN, ranks);
#endif
            rewards[agent] = -std::fabs(action - 3 * states[agent]);
        }
        if (comm->terminateTraining()) return;
    }
}

int main(int count, char **words) {
    smarties::Engine engine(count, words);
    if (engine.parse()) return 1;
    engine.run(play);
}
