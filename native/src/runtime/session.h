// One file on one device: what its delegates share.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "base/system.h"
#include "runtime/pipelines.h"
#include "vk/commands.h"
#include "vk/device.h"

namespace vkd {

// The bytes of a weight, by its key. It throws if there are none.
using DataSource = std::function<Contents(std::string_view)>;

// Weights and state, by name.
using Residents = std::map<std::string, Allocation, std::less<>>;

// VKDELEGATE_SEED, or else a new one.
uint64_t choose_seed();

struct Session {
  explicit Session(const char* selector) : device(open_device(selector)), lane(device->context) {}

  // Hold it for each call, since methods share state.
  std::unique_lock<std::mutex> take_turn() {
    device->context.check_usable();  // first: a forked child may find the mutex held for good
    std::unique_lock turn(mutex);
    device->context.check_usable();
    return turn;
  }

  std::shared_ptr<Device> device;
  Lane lane;
  Residents residents;
  uint64_t seed = choose_seed();
  std::mutex mutex;
};

// A library in a session, with the rung that its device takes.
struct Program {
  // Without a session to join, it starts one.
  Program(Library stored_library, const vkd_options& options, std::shared_ptr<Session> joined = {})
      : library(std::move(stored_library)),
        session(joined ? std::move(joined) : std::make_shared<Session>(options.device)),
        rung(library.rung_for(session->device->context.physical().report,
                              options.target ? options.target : environment("VKDELEGATE_TARGET"))),
        pipelines(session->device->context, library, choose_cache_folder(options.cache_folder)) {}

  const stored::Resident& resident(uint32_t index) const { return *rung.residents()->Get(index); }

  Library library;
  std::shared_ptr<Session> session;
  const stored::Rung& rung;
  Pipelines pipelines;
};

}  // namespace vkd
