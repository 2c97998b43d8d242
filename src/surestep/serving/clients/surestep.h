/* A client for `surestep serve`, protocol 1, for C99 and C++ on POSIX systems. MIT licence.
 *
 * With a strict -std=c99, include it before any other header. A connection is for one thread.
 * Once a call has failed or the run is over, all calls do nothing and return 0.
 */
#ifndef SURESTEP_H
#define SURESTEP_H

#if defined(__STRICT_ANSI__) && !defined(_POSIX_C_SOURCE) && !defined(__APPLE__)
#define _POSIX_C_SOURCE 200809L
#endif

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef SURESTEP_API
#define SURESTEP_API static inline
#endif
#ifndef SURESTEP_PATIENCE_SECONDS
#define SURESTEP_PATIENCE_SECONDS 30
#endif

typedef struct surestep surestep;

/* NULL stands for SURESTEP_ADDRESS (or 127.0.0.1:7433), and for SURESTEP_TOKEN. */
SURESTEP_API surestep *surestep_connect(const char *address, const char *token);

/* Spaces are JSON, such as {"box": 4} and {"discrete": 2}. A NULL name is the shared policy.
 * Returns the `policy` of the calls below. */
SURESTEP_API int surestep_declare(surestep *server, const char *name, const char *observation,
                                  const char *action);

/* Fills `action`. The reward is for the agent's previous action. Its first call begins its episode. */
SURESTEP_API int surestep_act(surestep *server, int policy, int agent, const double *observation,
                              double reward, double *action);

/* The same for `count` agents in one round trip, with each array's entries agent after agent.
 * `masks` is NULL, or has a byte for each option: 1 if it is allowed. */
SURESTEP_API int surestep_act_all(surestep *server, int policy, int count, const int *agents,
                                  const double *observations, const double *rewards,
                                  const unsigned char *masks, double *actions);

/* A number of your own, which is logged when the episode ends. Call it before surestep_end.
 * A limit's cost, or a duration, is instead reported after every action, before the next call. */
SURESTEP_API int surestep_report(surestep *server, int policy, int agent, const char *name,
                                 double value);

/* An episode's last step. Set `truncated` for a time limit. */
SURESTEP_API int surestep_end(surestep *server, int policy, int agent, const double *observation,
                              double reward, int truncated);

/* Gives an episode up with no last step. It counts as truncated. */
SURESTEP_API int surestep_leave(surestep *server, int policy, int agent);

/* The numbers in one agent's observation, action or mask. */
enum { SURESTEP_OBSERVATION, SURESTEP_ACTION, SURESTEP_MASK };
SURESTEP_API int surestep_size(const surestep *server, int policy, int part);

/* 0 once the run is over or a call has failed. */
SURESTEP_API int surestep_running(const surestep *server);

/* Why a call failed, or NULL. */
SURESTEP_API const char *surestep_error(const surestep *server);

/* Frees the connection. Prints any error to stderr and returns 1, or else 0: an exit status. */
SURESTEP_API int surestep_close(surestep *server);

/* The rest is the implementation. */

enum { SURESTEP__HELLO = 1, SURESTEP__DECLARE, SURESTEP__STEP, SURESTEP__REPORT, SURESTEP__LEAVE };
enum { SURESTEP__OK = 64, SURESTEP__DONE, SURESTEP__HEADER = 5, SURESTEP__POLICIES = 64 };

struct surestep {
    int socket, running, policies;
    uint32_t sizes[SURESTEP__POLICIES][3];
    unsigned char *out, in[8192];
    size_t out_size, out_room, frame_start, in_start, in_end;
    char error[2048];
};

static inline int surestep__fail(surestep *s, const char *text, const char *detail) {
    if (s->running) snprintf(s->error, sizeof s->error, "%s%.1000s", text, detail);
    return s->running = 0;
}

static inline void surestep__put(surestep *s, const void *bytes, size_t size) {
    if (s->out_size + size > s->out_room) {
        size_t room = 2 * (s->out_size + size);
        unsigned char *grown = (unsigned char *)realloc(s->out, room);
        if (!grown) {
            surestep__fail(s, "Out of memory.", "");
            return;
        }
        s->out = grown;
        s->out_room = room;
    }
    if (size) memcpy(s->out + s->out_size, bytes, size);
    s->out_size += size;
}

static inline void surestep__put_number(surestep *s, uint64_t number, size_t size) {
    unsigned char bytes[8];
    for (size_t i = 0; i < size; i++) bytes[i] = (unsigned char)(number >> 8 * i);
    surestep__put(s, bytes, size);
}

static inline void surestep__put_doubles(surestep *s, const double *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t bits;
        memcpy(&bits, values + i, 8);
        surestep__put_number(s, bits, 8);
    }
}

static inline void surestep__put_text(surestep *s, const char *text) {
    surestep__put(s, text, strlen(text));
}

static inline void surestep__put_json_string(surestep *s, const char *text) {
    surestep__put_text(s, "\"");
    for (; text && *text; text++) {
        char escaped[8];
        snprintf(escaped, sizeof escaped, "\\u%04x", (unsigned char)*text);
        if (*text == '"' || *text == '\\' || (unsigned char)*text < 32)
            surestep__put_text(s, escaped);
        else
            surestep__put(s, text, 1);
    }
    surestep__put_text(s, "\"");
}

static inline void surestep__begin(surestep *s, int kind) {
    s->frame_start = s->out_size;
    surestep__put_number(s, (uint64_t)kind << 32, SURESTEP__HEADER);
}

static inline void surestep__begin_for(surestep *s, int kind, int policy, int agent) {
    surestep__begin(s, kind);
    surestep__put_number(s, (uint32_t)policy, 4);
    surestep__put_number(s, (uint32_t)agent, 4);
}

static inline void surestep__finish(surestep *s) {
    size_t size = s->out_size - s->frame_start - SURESTEP__HEADER;
    for (size_t i = 0; s->running && i < 4; i++)
        s->out[s->frame_start + i] = (unsigned char)(size >> 8 * i);
}

/* A failure is left to the read that follows, since the server may have said why it hung up. */
static inline void surestep__send(surestep *s) {
#ifdef MSG_NOSIGNAL
    const int flags = MSG_NOSIGNAL;
#else
    const int flags = 0;
#endif
    for (size_t done = 0; s->running && done < s->out_size;) {
        ssize_t sent = send(s->socket, s->out + done, s->out_size - done, flags);
        if (sent < 0 && errno != EINTR) break;
        if (sent > 0) done += (size_t)sent;
    }
    s->out_size = 0;
}

static inline uint64_t surestep__get_number(surestep *s, size_t size) {
    uint64_t number = 0;
    for (size_t i = 0; s->running && i < size;) {
        if (s->in_start < s->in_end) {
            number |= (uint64_t)s->in[s->in_start++] << 8 * i++;
            continue;
        }
        ssize_t got = recv(s->socket, s->in, sizeof s->in, 0);
        s->in_start = 0;
        s->in_end = got > 0 ? (size_t)got : 0;
        if (got == 0 || (got < 0 && errno != EINTR))
            surestep__fail(s, "The connection to the surestep server was lost.", "");
    }
    return number;
}

/* Sends what is queued, and reads the header of a reply whose body should have `size` bytes. */
static inline int surestep__reply(surestep *s, size_t size) {
    surestep__send(s);
    uint64_t length = surestep__get_number(s, 4), kind = surestep__get_number(s, 1);
    if (!s->running || (kind == SURESTEP__OK && length == size)) return s->running;
    if (kind == SURESTEP__DONE) return s->running = 0;
    if (kind != SURESTEP__DONE + 1)
        return surestep__fail(s, "What answers there is no surestep server.", "");
    char text[1001] = {0};
    for (size_t i = 0; i < length && i + 1 < sizeof text; i++)
        text[i] = (char)surestep__get_number(s, 1);
    return surestep__fail(s, "", text);
}

static inline int surestep__knows(surestep *s, int policy) {
    if (!surestep_running(s)) return 0;
    if (policy >= 0 && policy < s->policies) return 1;
    return surestep__fail(s, "The policy is not one that surestep_declare returned.", "");
}

static inline void surestep__put_step(surestep *s, int policy, int agent, int flags, double reward,
                                      const double *observation, const unsigned char *mask) {
    surestep__begin_for(s, SURESTEP__STEP, policy, agent);
    surestep__put_number(s, (uint64_t)flags, 1);
    surestep__put_doubles(s, &reward, 1);
    surestep__put_doubles(s, observation, s->sizes[policy][SURESTEP_OBSERVATION]);
    if (mask) surestep__put(s, mask, s->sizes[policy][SURESTEP_MASK]);
    surestep__finish(s);
}

static inline int surestep__open(int family, const struct sockaddr *place, size_t size) {
    const int on = 1, descriptor = socket(family, SOCK_STREAM, 0);
    if (descriptor < 0) return -1;
    if (connect(descriptor, place, (socklen_t)size) != 0) {
        close(descriptor);
        return -1;
    }
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    if (family != AF_UNIX) {
        setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        setsockopt(descriptor, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    }
#ifdef SO_NOSIGPIPE
    setsockopt(descriptor, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#endif
    return descriptor;
}

static inline int surestep__open_unix(const char *path) {
    struct sockaddr_un place;
    size_t length = strlen(path);
    if (length >= sizeof place.sun_path) return -1;
    memset(&place, 0, sizeof place);
    place.sun_family = AF_UNIX;
    memcpy(place.sun_path, path, length);
    if (path[0] == '@') place.sun_path[0] = 0;
    length += offsetof(struct sockaddr_un, sun_path) + (path[0] != '@');
    return surestep__open(AF_UNIX, (const struct sockaddr *)&place, length);
}

static inline int surestep__open_tcp(const char *address) {
    const char *colon = strrchr(address, ':');
    const int bracket = address[0] == '[';
    char host[256] = "127.0.0.1";
    struct addrinfo hints, *found;
    int descriptor = -1;
    if (colon && colon - address > 2 * bracket)
        snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * bracket, address + bracket);
    memset(&hints, 0, sizeof hints);
    hints.ai_socktype = SOCK_STREAM;
    if (getaddrinfo(host, colon ? colon + 1 : address, &hints, &found) != 0) return -1;
    for (struct addrinfo *each = found; each && descriptor < 0; each = each->ai_next)
        descriptor = surestep__open(each->ai_family, each->ai_addr, each->ai_addrlen);
    freeaddrinfo(found);
    return descriptor;
}

static inline int surestep__open_any(const char *address) {
    if (strncmp(address, "tcp://", 6) == 0) return surestep__open_tcp(address + 6);
    if (strncmp(address, "unix:", 5) == 0) return surestep__open_unix(address + 5);
    return strchr(address, '/') ? surestep__open_unix(address) : surestep__open_tcp(address);
}

SURESTEP_API surestep *surestep_connect(const char *address, const char *token) {
    surestep *s = (surestep *)calloc(1, sizeof *s);
    const char *copy = getenv("SURESTEP_COPY");
    if (!s) return NULL;
    s->running = 1;
    if (!address || !*address) address = getenv("SURESTEP_ADDRESS");
    if (!address || !*address) address = "127.0.0.1:7433";
    for (int tries = 10 * SURESTEP_PATIENCE_SECONDS; (s->socket = surestep__open_any(address)) < 0;) {
        if (tries-- <= 0) {
            surestep__fail(s, "No surestep server answers at ", address);
            return s;
        }
        poll(NULL, 0, 100);
    }
    surestep__begin(s, SURESTEP__HELLO);
    surestep__put_text(s, "{\"protocol\": 1, \"token\": ");
    surestep__put_json_string(s, token && *token ? token : getenv("SURESTEP_TOKEN"));
    surestep__put_text(s, ", \"copy\": ");
    surestep__put_text(s, copy && *copy ? copy : "null");
    surestep__put_text(s, "}");
    surestep__finish(s);
    surestep__reply(s, 0);
    return s;
}

SURESTEP_API int surestep_declare(surestep *s, const char *name, const char *observation,
                                  const char *action) {
    if (!surestep_running(s)) return 0;
    if (s->policies == SURESTEP__POLICIES) return surestep__fail(s, "Too many declarations.", "");
    surestep__begin(s, SURESTEP__DECLARE);
    surestep__put_text(s, "{\"policy\": ");
    surestep__put_json_string(s, name);
    surestep__put_text(s, ", \"observation\": ");
    surestep__put_text(s, observation);
    surestep__put_text(s, ", \"action\": ");
    surestep__put_text(s, action);
    surestep__put_text(s, "}");
    surestep__finish(s);
    if (!surestep__reply(s, 16)) return 0;
    surestep__get_number(s, 4); /* its number, which is the count so far */
    for (int part = 0; part < 3; part++)
        s->sizes[s->policies][part] = (uint32_t)surestep__get_number(s, 4);
    return s->policies++;
}

SURESTEP_API int surestep_act_all(surestep *s, int policy, int count, const int *agents,
                                  const double *observations, const double *rewards,
                                  const unsigned char *masks, double *actions) {
    if (!surestep__knows(s, policy)) return 0;
    const uint32_t *sizes = s->sizes[policy];
    for (int i = 0; i < count; i++)
        surestep__put_step(s, policy, agents[i], 0, rewards[i],
                           observations + (size_t)i * sizes[SURESTEP_OBSERVATION],
                           masks ? masks + (size_t)i * sizes[SURESTEP_MASK] : NULL);
    for (int i = 0; i < count && surestep__reply(s, 8 * (size_t)sizes[SURESTEP_ACTION]); i++) {
        for (uint32_t j = 0; j < sizes[SURESTEP_ACTION]; j++) {
            uint64_t bits = surestep__get_number(s, 8);
            memcpy(actions++, &bits, 8);
        }
    }
    return s->running;
}

SURESTEP_API int surestep_act(surestep *s, int policy, int agent, const double *observation,
                              double reward, double *action) {
    return surestep_act_all(s, policy, 1, &agent, observation, &reward, NULL, action);
}

SURESTEP_API int surestep_report(surestep *s, int policy, int agent, const char *name,
                                 double value) {
    if (!surestep__knows(s, policy)) return 0;
    surestep__begin_for(s, SURESTEP__REPORT, policy, agent);
    surestep__put_doubles(s, &value, 1);
    surestep__put_text(s, name);
    surestep__finish(s);
    return surestep__reply(s, 0);
}

SURESTEP_API int surestep_end(surestep *s, int policy, int agent, const double *observation,
                              double reward, int truncated) {
    if (!surestep__knows(s, policy)) return 0;
    surestep__put_step(s, policy, agent, truncated ? 2 : 1, reward, observation, NULL);
    return surestep__reply(s, 0);
}

SURESTEP_API int surestep_leave(surestep *s, int policy, int agent) {
    if (!surestep__knows(s, policy)) return 0;
    surestep__begin_for(s, SURESTEP__LEAVE, policy, agent);
    surestep__finish(s);
    return surestep__reply(s, 0);
}

SURESTEP_API int surestep_size(const surestep *s, int policy, int part) {
    const int is_known = s && policy >= 0 && policy < s->policies && part >= 0 && part < 3;
    return is_known ? (int)s->sizes[policy][part] : 0;
}

SURESTEP_API int surestep_running(const surestep *s) { return s && s->running; }

SURESTEP_API const char *surestep_error(const surestep *s) {
    return !s ? "Out of memory." : s->error[0] ? s->error : NULL;
}

SURESTEP_API int surestep_close(surestep *s) {
    const char *error = surestep_error(s);
    const int status = error != NULL;
    if (error) fprintf(stderr, "surestep: %s\n", error);
    if (s && s->socket >= 0) close(s->socket);
    if (s) free(s->out);
    free(s);
    return status;
}

#endif
