// An application in smarties' manner. Each agent is to answer its state x with the action 3 x.
// Its argument is the number of agents. With MPI, the ranks hold their agents together.
#include "smarties.h"

#ifdef WITH_MPI
void play(smarties::Communicator *const comm, MPI_Comm ranks, int, char **words) {
    comm->envHasDistributedAgents();
    int rank;
    MPI_Comm_rank(ranks, &rank);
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
#ifdef WITH_MPI
            // In odd steps the first rank alone asks.
            double action = step % 2 && rank ? INFINITY : comm->recvAction(agent)[0];
            // The least value is the action only if every rank that asked has got it.
            MPI_Allreduce(MPI_IN_PLACE, &action, 1, MPI_DOUBLE, MPI_MIN, ranks);
#else
            const double action = comm->recvAction(agent)[0];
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
