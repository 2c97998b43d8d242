/* smarties' Engine and Communicator, for an application that `surestep serve` trains.
 *
 * They keep smarties' names, so that such an application compiles as it is. This is C++14, and
 * calls MPI only if the application's function takes an MPI_Comm. MIT licence.
 */
#ifndef SURESTEP_SMARTIES_H
#define SURESTEP_SMARTIES_H

#include "surestep.h"

#if !defined(MPI_VERSION) && defined(__has_include)
#if __has_include(<mpi.h>)
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>
#endif
#endif

/* Applications count on some of these, which smarties' header includes. */
#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <vector>

namespace smarties {

using Real = double;
using Uint = size_t;

namespace detail {

[[noreturn]] inline void refuse(const std::string &text) {
    std::cerr << "surestep: " << text << std::endl;
    std::exit(1);
}

inline void tell(const std::string &call, const std::string &instead) {
    std::cerr << "surestep: " << call << " has no effect here. " << instead << std::endl;
}

inline long variable(const char *name, long otherwise) {
    const char *text = std::getenv(name);
    return text && *text ? std::atol(text) : otherwise;
}

template <class T> std::string json_list(const std::vector<T> &values) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.precision(17);
    for (size_t i = 0; i < values.size(); i++) text << (i ? ", " : "") << std::boolalpha << values[i];
    return "[" + text.str() + "]";
}

/* What the calls before the first state have said of one policy. */
struct Problem {
    size_t state_size = 0, action_size = 0;
    int stack = 1, width = 0, height = 0;
    bool has_memory = false, shares_noise = false;
    std::vector<bool> observable, bounded;
    std::vector<double> low, high;
    std::vector<int> options;

    std::string observation_space() const {
        const int size = int(state_size) - int(std::count(observable.begin(), observable.end(), false));
        const auto shape = width ? std::vector<int>{size / (width * height), height, width}
                                 : std::vector<int>{size};
        return "{\"box\": " + json_list(shape) + ", \"stack\": " + std::to_string(stack) +
               (has_memory ? ", \"memory\": true}" : "}");
    }

    std::string action_space(bool learns) const {
        std::string text = "{\"box\": " + std::to_string(action_size);
        if (options.size() == 1) text = "{\"discrete\": " + std::to_string(options[0]);
        if (options.size() > 1) text = "{\"multi_discrete\": " + json_list(options);
        if (options.empty() && !low.empty())
            text += ", \"low\": " + json_list(low) + ", \"high\": " + json_list(high) +
                    ", \"bounded\": " + json_list(bounded);
        return text + (shares_noise ? ", \"shared_noise\": true" : "") +
               (learns ? "}" : ", \"learn\": false}");
    }
};

struct Agent {
    int policy = 0, late_states = 0; /* that were sent since the run was over */
    bool is_playing = false, is_waiting = false;
    std::vector<double> action;
};

} // namespace detail

/* States wait until an action is asked for, so that many agents take one round trip. */
class Communicator {
  public:
    Communicator(const Communicator &) = delete;
    ~Communicator() {
        if (server) surestep_close(server);
    }

    void setNumAgents(int count) {
        problem(0);
        agent_count = count;
    }
    void agentsDefineDifferentMDP() {
        problems.resize(size_t(agent_count), detail::Problem(problem(0)));
        has_own_policies = true;
    }
    void disableDataTrackingForAgents(int from, int to) {
        problem(0);
        untracked.push_back({from, to});
    }
    /* All ranks then hold one agent together: the first speaks for it, and each gets its action. */
    void envHasDistributedAgents() {
        problem(0);
        is_distributed = bool(broadcast);
    }
    void setStateActionDims(int state_size, int action_size, int agent = 0) {
        problem(agent).state_size = size_t(state_size);
        problem(agent).action_size = size_t(action_size);
    }
    void setActionScales(const std::vector<double> &upper, const std::vector<double> &lower,
                         bool bounded, int agent = 0) {
        setActionScales(upper, lower, std::vector<bool>(upper.size(), bounded), agent);
    }
    void setActionScales(const std::vector<double> &upper, const std::vector<double> &lower,
                         const std::vector<bool> &bounded, int agent = 0) {
        detail::Problem &own = problem(agent);
        for (size_t size : {upper.size(), lower.size(), bounded.size()})
            expect("setActionScales", size, own.action_size);
        own.low = lower, own.high = upper, own.bounded = bounded;
        for (size_t i = 0; i < upper.size(); i++)
            if (own.low[i] > own.high[i]) std::swap(own.low[i], own.high[i]);
    }
    void setActionOptions(int options, int agent = 0) {
        setActionOptions(std::vector<int>(1, options), agent);
    }
    void setActionOptions(const std::vector<int> &options, int agent = 0) {
        expect("setActionOptions", options.size(), problem(agent).action_size);
        problem(agent).options = options;
    }
    void setStateObservable(const std::vector<bool> &observable, int agent = 0) {
        expect("setStateObservable", observable.size(), problem(agent).state_size);
        problem(agent).observable = observable;
    }
    /* smarties starts from these scales, and then measures its own. surestep measures at once. */
    void setStateScales(const std::vector<double> &upper, const std::vector<double> &lower,
                        int agent = 0) {
        for (size_t size : {upper.size(), lower.size()})
            expect("setStateScales", size, problem(agent).state_size);
    }
    void setNumAppendedPastObservations(int count, int agent = 0) { problem(agent).stack = count + 1; }
    void setIsPartiallyObservable(int agent = 0) { problem(agent).has_memory = true; }
    void agentsShareExplorationNoise(int agent = 0) { problem(agent).shares_noise = true; }
    void setPreprocessingConv2d(int width, int height, int, int, int, int, int agent = 0) {
        if (problem(agent).width) return;
        problem(agent).width = width, problem(agent).height = height;
        detail::tell("The size of setPreprocessingConv2d's layers", "--cnn chooses them.");
    }

    void finalizeProblemDescription() {
        if (!agents.empty()) return;
        if (speaks()) server = surestep_connect(nullptr, nullptr);
        std::map<std::pair<int, bool>, int> declared;
        agents.resize(size_t(agent_count));
        for (int agent = 0; agent < agent_count; agent++) {
            const auto holds = [agent](std::pair<int, int> range) {
                return range.first <= agent && agent < range.second;
            };
            const bool learns = std::none_of(untracked.begin(), untracked.end(), holds);
            const auto key = std::make_pair(has_own_policies ? agent : 0, learns);
            const detail::Problem &own = problem_of(agent);
            const std::string name = (agent < 10 ? "0" : "") + std::to_string(agent);
            if (server && !declared.count(key))
                declared[key] = surestep_declare(server, has_own_policies ? name.c_str() : nullptr,
                                                 own.observation_space().c_str(),
                                                 own.action_space(learns).c_str());
            agents[size_t(agent)].policy = declared[key];
            agents[size_t(agent)].action.resize(own.action_size);
        }
        stop_if_refused();
    }

    void sendInitState(const std::vector<double> &state, int agent = 0) {
        detail::Agent &own = ready(agent);
        if (own.is_playing) { /* its last episode had no end */
            flush();
            if (surestep_running(server)) surestep_leave(server, own.policy, agent);
        }
        own.is_playing = true;
        send(agent, 0, state, 0);
    }
    void sendState(const std::vector<double> &state, double reward, int agent = 0) {
        send(agent, 0, state, reward);
    }
    void sendTermState(const std::vector<double> &state, double reward, int agent = 0) {
        send(agent, 1, state, reward);
    }
    void sendLastState(const std::vector<double> &state, double reward, int agent = 0) {
        send(agent, 2, state, reward);
    }

    std::vector<double> recvAction(int agent = 0) const {
        if (agent < 0 || size_t(agent) >= agents.size() || !agents[size_t(agent)].is_playing)
            detail::refuse("recvAction(" + std::to_string(agent) +
                           ") needs a state of that agent, and not its last one.");
        if (agents[size_t(agent)].is_waiting) flush();
        return agents[size_t(agent)].action;
    }
    /* With several discrete dimensions, the first one counts fastest. */
    int recvDiscreteAction(int agent = 0) const {
        const std::vector<double> action = recvAction(agent);
        const std::vector<int> &options = problem_of(agent).options;
        if (options.empty()) detail::refuse("recvDiscreteAction needs setActionOptions.");
        int label = 0;
        for (size_t i = options.size(); i--;) label = label * options[i] + int(action[i]);
        return label;
    }

    std::vector<double> getOptimizationParameters(int agent = 0) {
        sendInitState({}, agent);
        return recvAction(agent);
    }
    void setOptimizationEvaluation(Real reward, int agent = 0) { sendTermState({}, reward, agent); }

    bool terminateTraining() const { return is_over; }
    bool isTraining() const { return detail::variable("SURESTEP_TRAINING", 1) != 0; }
    std::mt19937 &getPRNG() { return generator; }
    Real getUniformRandom(Real begin = 0, Real end = 1) {
        return std::uniform_real_distribution<Real>(begin, end)(generator);
    }
    Real getNormalRandom(Real mean = 0, Real deviation = 1) {
        return std::normal_distribution<Real>(mean, deviation)(generator);
    }
    unsigned getLearnersGradStepsNum(int = 0) { unknown("getLearnersGradStepsNum"); }
    unsigned getLearnersTrainingTimeStepsNum(int = 0) { unknown("getLearnersTrainingTimeStepsNum"); }
    double getLearnersAvgCumulativeReward(int = 0) { unknown("getLearnersAvgCumulativeReward"); }

  private:
    friend class Engine;
    explicit Communicator(unsigned long seed) : generator(seed) {}

    surestep *server = nullptr;
    std::mt19937 generator;
    std::vector<detail::Problem> problems{1};
    std::vector<std::pair<int, int>> untracked;
    int agent_count = 1, rank = 0;
    bool has_own_policies = false, is_distributed = false;
    std::function<void(std::vector<double> &)> broadcast; /* from the first rank */
    std::function<void()> finish = [] {};
    mutable std::vector<detail::Agent> agents;
    mutable std::vector<int> sent; /* the agent of each queued frame, or -1 if it ends an episode */
    mutable bool is_over = false;

    bool speaks() const { return !is_distributed || rank == 0; }
    const detail::Problem &problem_of(int agent) const {
        return problems[has_own_policies ? size_t(agent) : 0];
    }
    [[noreturn]] static void unknown(const std::string &call) {
        detail::refuse(call + " cannot be answered here. The run's metrics.jsonl has the figure.");
    }
    static void expect(const std::string &call, size_t size, size_t declared) {
        if (size != declared)
            detail::refuse(call + " has " + std::to_string(size) + " numbers, where " +
                           std::to_string(declared) + " were declared.");
    }
    void stop_if_refused() const {
        if (server && surestep_error(server)) detail::refuse(surestep_error(server));
    }

    detail::Problem &problem(int agent) {
        if (!agents.empty()) detail::refuse("The problem cannot be changed after its first state.");
        if (agent < 0 || size_t(agent) >= problems.size())
            detail::refuse("Agent " + std::to_string(agent) +
                           " has no problem of its own. Call agentsDefineDifferentMDP first.");
        return problems[size_t(agent)];
    }

    /* Returns an agent, once any action that it did not ask for is out of the way. */
    detail::Agent &ready(int agent) {
        finalizeProblemDescription();
        if (agent < 0 || agent >= agent_count)
            detail::refuse("There is no agent " + std::to_string(agent) + ", since setNumAgents has " +
                           std::to_string(agent_count) + ".");
        if (agents[size_t(agent)].is_waiting) flush();
        return agents[size_t(agent)];
    }

    void send(int agent, int flags, const std::vector<double> &state, double reward) {
        detail::Agent &own = ready(agent);
        if (is_over && ++own.late_states > 2) { /* it has had time to ask terminateTraining */
            finish();
            std::exit(0);
        }
        const detail::Problem &given = problem_of(agent);
        if (!own.is_playing)
            detail::refuse("Agent " + std::to_string(agent) +
                           " has no episode under way. sendInitState begins one.");
        expect("A state", state.size(), given.state_size);
        std::vector<double> seen;
        for (size_t i = 0; i < state.size(); i++)
            if (given.observable.empty() || given.observable[i]) seen.push_back(state[i]);
        if (surestep_running(server))
            surestep__put_step(server, own.policy, agent, flags, reward, seen.data(), nullptr);
        own.is_playing = own.is_waiting = !flags;
        sent.push_back(flags ? -1 : agent);
        /* Every rank sends, but not every rank need ask. And after the last episode it may exit. */
        const auto plays = [](const detail::Agent &each) { return each.is_playing; };
        if (is_distributed || (flags && std::none_of(agents.begin(), agents.end(), plays))) flush();
    }

    /* When the run is over, each agent keeps its last action, and terminateTraining says so. */
    void flush() const {
        std::vector<double> answers;
        for (int agent : sent) {
            const size_t size = agent < 0 ? 0 : agents[size_t(agent)].action.size();
            const bool has_reply = surestep_running(server) && surestep__reply(server, 8 * size);
            for (size_t i = 0; i < size; i++) {
                answers.push_back(agents[size_t(agent)].action[i]);
                const uint64_t bits = has_reply ? surestep__get_number(server, 8) : 0;
                if (has_reply) memcpy(&answers.back(), &bits, 8);
            }
        }
        stop_if_refused();
        answers.push_back(server && !surestep_running(server));
        if (is_distributed) broadcast(answers);
        is_over = answers.back() > 0;
        auto next = answers.begin();
        for (int agent : sent) {
            if (agent < 0) continue;
            for (double &value : agents[size_t(agent)].action) value = *next++;
            agents[size_t(agent)].is_waiting = false;
        }
        sent.clear();
    }
};

/* Reads the application's arguments, and runs its function. */
class Engine {
  public:
    Engine(int count, char **words) : arguments(words, words + count) {}
    explicit Engine(std::vector<std::string> words) : arguments(std::move(words)) {}
#ifdef MPI_VERSION
    Engine(MPI_Comm given, int count, char **words)
        : arguments(words, words + count), world(std::make_shared<MPI_Comm>(given)) {}
#endif

    /* Returns 1, after saying why, for a flag of smarties that the server decides here. */
    int parse() {
        const std::map<std::string, std::string> servers_flags = {
            {"--nEnvironments", "--copies"},
            {"--nTrainSteps", "--steps"},
            {"--nEvalEpisodes", "--policy RUN --episodes"},
            {"--restart", "--init or --policy"},
            {"--setupFolder", "absolute paths within --launch"},
            {"--nStepPappSett", "a run for each file, with --init"},
        };
        const std::vector<std::string> given = std::move(arguments);
        arguments.clear();
        for (size_t i = 0; i < given.size(); i++) {
            const size_t equals = given[i].find('=');
            const std::string flag = given[i].substr(0, equals);
            const auto value = [&] {
                if (equals != std::string::npos) return given[i].substr(equals + 1);
                if (++i == given.size()) detail::refuse(flag + " needs a value.");
                return given[i];
            };
            if (servers_flags.count(flag)) {
                std::cerr << "surestep: " << flag << " is the server's to decide: use "
                          << servers_flags.at(flag) << "." << std::endl;
                return 1;
            }
            if (flag == "--randSeed") setRandSeed(Uint(std::atol(value().c_str())));
            else if (flag == "--workerProcessesPerEnv") ranks = std::atoi(value().c_str());
            else if (flag == "--appSettings") setSimulationArgumentsFilePath(value());
            else if (flag == "--nThreads" || flag == "--nMasters" || flag == "--learnersOnWorkers" ||
                     flag == "--logAllSamples" || flag == "--redirectAppStdoutToFile")
                leave_to_server(flag + " " + value());
            else arguments.push_back(given[i]);
        }
        return 0;
    }

    void run(const std::function<void(Communicator *, int, char **)> &application) {
        const long mpi_rank = detail::variable("OMPI_COMM_WORLD_RANK", detail::variable("PMI_RANK", 0));
        Communicator communicator(seed_of(mpi_rank));
        call(communicator, application);
    }
    void run(const std::function<void(Communicator *)> &application) {
        run([&](Communicator *communicator, int, char **) { application(communicator); });
    }
#ifdef MPI_VERSION
    void run(const std::function<void(Communicator *, MPI_Comm, int, char **)> &application) {
        int was_started = 0, rank = 0, size = 1, threading = 0;
        MPI_Initialized(&was_started);
        if (!was_started) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading);
        MPI_Comm all = world ? *std::static_pointer_cast<MPI_Comm>(world) : MPI_COMM_WORLD, own, ours;
        MPI_Comm_rank(all, &rank);
        MPI_Comm_size(all, &size);
        if (ranks > 0 && size % ranks)
            detail::refuse("A simulation has " + std::to_string(ranks) + " ranks, and there are " +
                           std::to_string(size) + ". Launch it by mpirun -n " + std::to_string(ranks) + ".");
        MPI_Comm_split(all, ranks > 0 ? rank / ranks : 0, rank, &own);
        MPI_Comm_dup(own, &ours); /* so that our messages cannot meet the application's */
        Communicator communicator(seed_of(rank));
        MPI_Comm_rank(own, &communicator.rank);
        communicator.broadcast = [ours](std::vector<double> &values) {
            MPI_Bcast(values.data(), int(values.size()), MPI_DOUBLE, 0, ours);
        };
        communicator.finish = [was_started] { was_started || MPI_Finalize(); };
        call(communicator, [&](Communicator *each, int count, char **words) {
            application(each, own, count, words);
        });
        communicator.finish();
    }
    void run(const std::function<void(Communicator *, MPI_Comm)> &application) {
        run([&](Communicator *each, MPI_Comm own, int, char **) { application(each, own); });
    }
#endif

    void setNworkersPerEnvironment(Uint count) { ranks = int(count); }
    void setRandSeed(Uint given) { seed = long(given) ^ detail::variable("SURESTEP_SEED", 0); }
    void setSimulationArgumentsFilePath(const std::string &path) {
        std::ifstream file(path);
        if (!file) detail::refuse("The application's arguments cannot be read from " + path + ".");
        for (std::string word; file >> std::quoted(word, '\'');) arguments.push_back(word);
    }
    void setNthreads(Uint) { leave_to_server("setNthreads"); }
    void setNmasters(Uint) { leave_to_server("setNmasters"); }
    void setNenvironments(Uint) { leave_to_server("setNenvironments"); }
    void setNumTrainingTimeSteps(Uint) { leave_to_server("setNumTrainingTimeSteps"); }
    void setNumEvaluationEpisodes(Uint) { leave_to_server("setNumEvaluationEpisodes"); }
    void setSimulationSetupFolderPath(const std::string &) { leave_to_server("setSimulationSetupFolderPath"); }
    void setRestartFolderPath(const std::string &) { leave_to_server("setRestartFolderPath"); }
    void setIsLoggingAllData(int) { leave_to_server("setIsLoggingAllData"); }
    void setAreLearnersOnWorkers(bool) { leave_to_server("setAreLearnersOnWorkers"); }
    void setRedirectAppScreenOutput(bool = true) { leave_to_server("setRedirectAppScreenOutput"); }

  private:
    std::vector<std::string> arguments;
    std::shared_ptr<void> world; /* an MPI_Comm, so that the class is the same without MPI */
    long seed = detail::variable("SURESTEP_SEED", long(std::random_device()() / 2));
    int ranks = 0; /* of one simulation, or 0 for all that there are */

    static void leave_to_server(const std::string &what) {
        detail::tell(what, "The flags of `surestep serve` decide that.");
    }
    unsigned long seed_of(long rank) const { return (unsigned long)(seed + 1000003 * rank); }
    void call(Communicator &communicator,
              const std::function<void(Communicator *, int, char **)> &application) {
        std::vector<char *> words;
        for (std::string &word : arguments) words.push_back(&word[0]);
        words.push_back(nullptr);
        application(&communicator, int(arguments.size()), words.data());
        communicator.flush();
    }
};

} // namespace smarties

/* What smarties.f90 calls. A null `agent` is Fortran's absent argument. */
#define SMARTIES_C extern "C" __attribute__((used)) inline void
#define SMARTIES_AGENT (agent ? *agent : 0)
#define SMARTIES_ARRAY(type, name) std::vector<type>(name, name + size)
SMARTIES_C smarties_sendInitState(smarties::Communicator *c, const double *state, int size, const int *agent) {
    c->sendInitState(SMARTIES_ARRAY(double, state), SMARTIES_AGENT);
}
SMARTIES_C smarties_sendState(smarties::Communicator *c, const double *state, int size, double reward, const int *agent) {
    c->sendState(SMARTIES_ARRAY(double, state), reward, SMARTIES_AGENT);
}
SMARTIES_C smarties_sendTermState(smarties::Communicator *c, const double *state, int size, double reward, const int *agent) {
    c->sendTermState(SMARTIES_ARRAY(double, state), reward, SMARTIES_AGENT);
}
SMARTIES_C smarties_sendLastState(smarties::Communicator *c, const double *state, int size, double reward, const int *agent) {
    c->sendLastState(SMARTIES_ARRAY(double, state), reward, SMARTIES_AGENT);
}
SMARTIES_C smarties_recvAction(smarties::Communicator *c, double *action, int size, const int *agent) {
    const std::vector<double> values = c->recvAction(SMARTIES_AGENT);
    if (values.size() != size_t(size)) smarties::detail::refuse("recvAction has another size than was declared.");
    std::copy(values.begin(), values.end(), action);
}
SMARTIES_C smarties_setNumAgents(smarties::Communicator *c, int count) { c->setNumAgents(count); }
SMARTIES_C smarties_setStateActionDims(smarties::Communicator *c, int state_size, int action_size, const int *agent) {
    c->setStateActionDims(state_size, action_size, SMARTIES_AGENT);
}
SMARTIES_C smarties_setActionScales(smarties::Communicator *c, const double *upper, const double *lower, bool bounded, int size, const int *agent) {
    c->setActionScales(SMARTIES_ARRAY(double, upper), SMARTIES_ARRAY(double, lower), bounded, SMARTIES_AGENT);
}
SMARTIES_C smarties_setActionScalesBounds(smarties::Communicator *c, const double *upper, const double *lower, const bool *bounded, int size, const int *agent) {
    c->setActionScales(SMARTIES_ARRAY(double, upper), SMARTIES_ARRAY(double, lower), SMARTIES_ARRAY(bool, bounded), SMARTIES_AGENT);
}
SMARTIES_C smarties_setActionOptions(smarties::Communicator *c, int options, const int *agent) { c->setActionOptions(options, SMARTIES_AGENT); }
SMARTIES_C smarties_setActionOptionsPerDim(smarties::Communicator *c, const int *options, int size, const int *agent) {
    c->setActionOptions(SMARTIES_ARRAY(int, options), SMARTIES_AGENT);
}
SMARTIES_C smarties_setStateObservable(smarties::Communicator *c, const bool *observable, int size, const int *agent) {
    c->setStateObservable(SMARTIES_ARRAY(bool, observable), SMARTIES_AGENT);
}
SMARTIES_C smarties_setStateScales(smarties::Communicator *c, const double *upper, const double *lower, int size, const int *agent) {
    c->setStateScales(SMARTIES_ARRAY(double, upper), SMARTIES_ARRAY(double, lower), SMARTIES_AGENT);
}
SMARTIES_C smarties_setIsPartiallyObservable(smarties::Communicator *c, const int *agent) { c->setIsPartiallyObservable(SMARTIES_AGENT); }
SMARTIES_C smarties_finalizeProblemDescription(smarties::Communicator *c) { c->finalizeProblemDescription(); }
SMARTIES_C smarties_envHasDistributedAgents(smarties::Communicator *c) { c->envHasDistributedAgents(); }
SMARTIES_C smarties_agentsDefineDifferentMDP(smarties::Communicator *c) { c->agentsDefineDifferentMDP(); }
SMARTIES_C smarties_disableDataTrackingForAgents(smarties::Communicator *c, int from, int to) { c->disableDataTrackingForAgents(from, to); }
SMARTIES_C smarties_setPreprocessingConv2d(smarties::Communicator *c, int width, int height, int features, int kernels, int filter, int stride, const int *agent) {
    c->setPreprocessingConv2d(width, height, features, kernels, filter, stride, SMARTIES_AGENT);
}
SMARTIES_C smarties_setNumAppendedPastObservations(smarties::Communicator *c, int count, const int *agent) {
    c->setNumAppendedPastObservations(count, SMARTIES_AGENT);
}
SMARTIES_C smarties_getUniformRandom(smarties::Communicator *c, const double *begin, const double *end, double *sampled) {
    *sampled = c->getUniformRandom(begin ? *begin : 0, end ? *end : 1);
}
SMARTIES_C smarties_getNormalRandom(smarties::Communicator *c, const double *mean, const double *deviation, double *sampled) {
    *sampled = c->getNormalRandom(mean ? *mean : 0, deviation ? *deviation : 1);
}
#undef SMARTIES_C
#undef SMARTIES_AGENT
#undef SMARTIES_ARRAY

#endif
