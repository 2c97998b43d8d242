"""Learning from, or acting for, simulators that own their loop and connect over a socket.

A message goes from `server` (the sockets) through `session` (its meaning) to `batcher` (the
policy), and its reply goes back the same way. `service` ties these together.
"""
