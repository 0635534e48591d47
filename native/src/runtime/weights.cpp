#include "runtime/weights.h"

#include <array>
#include <charconv>
#include <list>
#include <random>

#include "runtime/recording.h"
#include "vk/staging.h"

namespace vkd {
namespace {

// State that holds the seed, and how many draws there have been.
constexpr std::string_view kGenerator = "generator";

void start_generator(Uploader& uploader, const Allocation& memory, uint64_t seed) {
  const std::array<uint64_t, 2> state = {seed, 0};
  if (memory.size() < sizeof state) damaged("its random generator is too small");
  uploader.copy({reinterpret_cast<const uint8_t*>(state.data()), sizeof state}, memory);
}

void upload(Uploader& uploader, const stored::Resident& resident, const Allocation& memory,
            const DataSource& source, uint64_t seed) {
  if (string_of(resident.name()) == kGenerator) {
    start_generator(uploader, memory, seed);
  } else if (string_of(resident.data_key()).empty()) {
    uploader.clear(memory);
  } else {
    uploader.copy(first_contents(resident, source).bytes, memory);
  }
}

const Allocation* find_resident(const Residents& residents, const stored::Resident& resident) {
  const auto found = residents.find(string_of(resident.name()));
  if (found == residents.end()) return nullptr;
  if (found->second.size() < resident.size())
    damaged("the weight '", found->first, "' has two sizes");
  return &found->second;
}

// Fills the buffers that one executable lacks. The session gets all of them, or none.
class Loading {
 public:
  Loading(Program& program, const DataSource& source)
      : program_(program),
        session_(*program.session),
        source_(source),
        uploader_(*session_.device, session_.lane) {}

  void run(const Executable& executable) {
    note_needs(executable, kForGood);
    // A prepack reads only lower indices, which this meets later.
    std::vector executables = {&executable};
    for (auto job = jobs_.rbegin(); job != jobs_.rend(); ++job) {
      if (program_.resident(job->first).kind() != stored::BufferKind::PACKED) continue;
      const uint32_t index = job->first;
      Job& packed = job->second;
      packed.prepack = read_prepack(program_.library, program_.rung, index);
      note_needs(packed.prepack, index);
      executables.push_back(&packed.prepack);
    }
    program_.pipelines.require(executables);

    for (auto& [index, job] : jobs_) {
      if (program_.resident(index).kind() == stored::BufferKind::PACKED) {
        pack(index, job);
      } else if (job.last_reader == kForGood) {
        memory_of(index);
      }
    }
    uploader_.send();
    Residents made;
    for (auto& [index, job] : jobs_) {
      if (job.last_reader != kForGood) continue;
      made.emplace(string_of(program_.resident(index).name()), std::move(job.memory));
    }
    session_.residents.merge(made);
  }

 private:
  static constexpr uint32_t kForGood = UINT32_MAX;

  struct Job {
    uint32_t last_reader;  // the packed weight after which this one can go
    Executable prepack;
    Allocation memory;
  };

  // Readers come in descending order, so the first to be noted is the last to read.
  void note_needs(const Executable& executable, uint32_t reader) {
    for (const Buffer& buffer : executable.buffers) {
      if (is_resident(buffer.kind) &&
          !find_resident(session_.residents, program_.resident(buffer.resident))) {
        jobs_.try_emplace(buffer.resident, Job{reader});
      }
    }
  }

  const Allocation& memory_of(uint32_t index) {
    const stored::Resident& resident = program_.resident(index);
    if (const Allocation* present = find_resident(session_.residents, resident)) return *present;
    Allocation& memory = jobs_.at(index).memory;
    if (!memory.size()) {
      memory = session_.device->memory.allocate(resident.size(), Place::kDevice);
      if (resident.kind() != stored::BufferKind::PACKED)
        upload(uploader_, resident, memory, source_, session_.seed);
    }
    return memory;
  }

  void pack(uint32_t index, Job& job) {
    memory_of(index);
    const std::vector buffers = job.prepack.buffers;
    {
      std::list<Allocation> scratch;
      const auto find_memory = [&](const Buffer& buffer) -> const Allocation& {
        if (is_resident(buffer.kind)) return memory_of(buffer.resident);
        const Place place = is_mapped(buffer.kind) ? Place::kHost : Place::kDevice;
        return scratch.emplace_back(session_.device->memory.allocate(buffer.size, place));
      };
      Recording recording(*session_.device, session_.lane, program_.pipelines,
                          std::move(job.prepack), find_memory);
      uploader_.send();
      recording.run({});
    }
    for (const Buffer& buffer : buffers) {
      const auto read = is_resident(buffer.kind) ? jobs_.find(buffer.resident) : jobs_.end();
      if (read != jobs_.end() && read->second.last_reader == index) read->second.memory = {};
    }
  }

  Program& program_;
  Session& session_;
  const DataSource& source_;
  std::map<uint32_t, Job> jobs_;
  Uploader uploader_;
};

}  // namespace

void load_for(const Executable& executable, Program& program, const DataSource& source) {
  Loading(program, source).run(executable);
}

const Allocation& resident_memory(const Program& program, const Buffer& buffer) {
  return *find_resident(program.session->residents, program.resident(buffer.resident));
}

void reset_state(Program& program, const DataSource& source) {
  Session& session = *program.session;
  Uploader uploader(*session.device, session.lane);
  for (const stored::Resident* resident : all(program.rung.residents())) {
    if (resident->kind() != stored::BufferKind::STATE) continue;
    if (const Allocation* memory = find_resident(session.residents, *resident)) {
      upload(uploader, *resident, *memory, source, session.seed);
    }
  }
  uploader.send();
}

uint64_t choose_seed() {
  const std::string word = environment("VKDELEGATE_SEED");
  if (word.empty()) {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), seed);
  if (error != std::errc() || end != word.data() + word.size()) {
    fail(VKD_ERROR_INPUT, "VKDELEGATE_SEED must be a whole number from 0 to 2**64 - 1, not '", word,
         "'.");
  }
  return seed;
}

void reseed(Session& session, uint64_t seed) {
  if (const auto found = session.residents.find(kGenerator); found != session.residents.end()) {
    Uploader uploader(*session.device, session.lane);
    start_generator(uploader, found->second, seed);
    uploader.send();
  }
  session.seed = seed;
}

Contents first_contents(const stored::Resident& resident, const DataSource& source) {
  const std::string_view key = string_of(resident.data_key());
  Contents contents = source(key);
  if (contents.bytes.size() != resident.data_size()) {
    fail(VKD_ERROR_FORMAT, "The weight '", key, "' has ", contents.bytes.size(), " bytes, not ",
         resident.data_size(), ". Use the .ptd file that was exported with this model.");
  }
  return contents;
}

}  // namespace vkd
