#include "smarties.h"

extern "C" void play(void *comm);

int main(int count, char **words) {
    smarties::Engine engine(count, words);
    if (engine.parse()) return 1;
    engine.run([](smarties::Communicator *const comm) { play(comm); });
}
