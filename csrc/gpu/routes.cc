#include "gpu/routes.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/settings.h"
#include "mpi/api.h"

namespace mpijax::gpu {
namespace {

struct Facts {
  Uuid gpu;
  int node;
  bool nccl, aware_mpi;
};

void warn_of_idle_gpus(const std::vector<Facts>& facts, int rank) {
  static bool warned = false;
  std::set<Uuid> used;
  int first = -1;
  for (int peer = 0; peer < std::ssize(facts); ++peer) {
    if (facts[peer].node != facts[rank].node) continue;
    used.insert(facts[peer].gpu);
    if (first < 0 && facts[peer].gpu == facts[rank].gpu) first = peer;
  }
  if (warned || first == rank || std::ssize(used) >= device_count()) return;
  warned = true;
  say("ranks ", first, " and ", rank,
      " share a GPU while another on their node is idle; call mpijax.use_local_gpu() before JAX "
      "starts");
}

}  // namespace

bool messages_go_direct() { return settings.gpu_transport == "mpi" && mpi::may_be_cuda_aware(); }

Routes::Routes(Group group, Transport& host)
    : group_(group),
      host_(host),
      host_compares_calls_(settings.check || settings.strict || host.kind() == TransportKind::kShm),
      staged_(make_staged(host, group.rank, group.size)) {}

void Routes::agree(const Device& device) {
  const std::string& wanted = settings.gpu_transport;
  std::vector<Facts> facts(group_.size);
  facts[group_.rank] = {CudaDevice::of(device).uuid(), settings.node, wanted != "mpi" && has_nccl(),
                        messages_go_direct()};
  mpi::Allgather(mpi::constants.in_place, sizeof(Facts), mpi::constants.byte, facts.data(),
                 sizeof(Facts), mpi::constants.byte, group_.comm);
  warn_of_idle_gpus(facts, group_.rank);

  const bool nccl = std::ranges::all_of(facts, &Facts::nccl);
  const bool aware_mpi = std::ranges::all_of(facts, &Facts::aware_mpi);
  if (wanted == "mpi" && !aware_mpi) {
    throw RecoverableError(
        "MPIJAX_GPU_TRANSPORT=mpi, but the MPI library reports no CUDA support; use staged or "
        "nccl");
  }
  if (wanted == "nccl" && !nccl) {
    throw RecoverableError(
        "MPIJAX_GPU_TRANSPORT=nccl, but a rank cannot load libnccl.so.2; install NCCL or use "
        "staged");
  }
  std::set<Uuid> gpus;
  for (const Facts& theirs : facts) gpus.insert(theirs.gpu);
  if (nccl && gpus.size() == facts.size()) {  // NCCL refuses two ranks on one GPU
    if (DeviceTransportPtr made = make_nccl(group_)) {
      direct_.push_back(std::move(made));
    } else if (wanted == "nccl") {
      throw RecoverableError(
          "MPIJAX_GPU_TRANSPORT=nccl, but NCCL failed to start; run with NCCL_DEBUG=WARN to see "
          "why");
    } else if (group_.rank == 0) {
      say("NCCL failed to start, so calls on GPUs go through the host; run with NCCL_DEBUG=WARN to "
          "see why");
    }
  }
  if (aware_mpi) direct_.push_back(make_aware_mpi(group_));
  agreed_ = true;
}

Transport& Routes::run(const Collective& original) {
  // A barrier also waits for the stream. When all is staged, ranks may differ in their devices.
  if (original.kind == Kind::kBarrier || original.in_pieces || settings.gpu_transport == "staged") {
    staged_->run(original);
    return *staged_;
  }
  const std::string what = text(original.call->what, " on a GPU");
  const Call call{what, original.call->site, ~original.call->signature};
  Collective c = original;
  c.call = &call;

  const auto compare_calls = [&] {
    if (host_compares_calls_) host_.run({.kind = Kind::kBarrier, .call = &call});
  };
  if (!agreed_) {
    compare_calls();
    agree(*c.device);
  }
  const auto direct = std::ranges::find_if(direct_, [&](const auto& t) { return t->supports(c); });
  if (direct != direct_.end()) compare_calls();
  Transport& chosen = direct == direct_.end() ? *staged_ : **direct;
  chosen.run(c);
  return chosen;
}

void Routes::abort_on_close() {
  for (const DeviceTransportPtr& transport : direct_) transport->abort_on_close();
}

}  // namespace mpijax::gpu
