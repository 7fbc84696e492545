// Implements the negotiation and the choice of GPU transports.
#include "gpu/routes.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/settings.h"
#include "gpu/nccl_abort.h"
#include "journal/wait.h"
#include "mpi/api.h"

namespace mpijax::gpu {
namespace {

// What each rank tells the others about its GPU and its libraries.
struct RankInfo {
  Uuid gpu;
  int node;
  bool nccl, aware_mpi;
};

// Warns once if this rank shares its GPU with a lower rank while their node has an unused GPU.
void warn_of_idle_gpus(const std::vector<RankInfo>& infos, int rank) {
  static bool warned = false;
  std::set<Uuid> used;
  int first = -1;
  for (int peer = 0; peer < std::ssize(infos); ++peer) {
    if (infos[peer].node != infos[rank].node) continue;
    used.insert(infos[peer].gpu);
    if (first < 0 && infos[peer].gpu == infos[rank].gpu) first = peer;
  }
  if (warned || first == rank || std::ssize(used) >= device_count()) return;
  warned = true;
  say("ranks ", first, " and ", rank,
      " share a GPU while another on their node is idle; call mpijax.use_local_gpu() before JAX "
      "starts");
}

// Lets the aborts of earlier NCCL communicators finish. An abort synchronises the device, so it
// should not overlap with the kernels of a new communicator.
void finish_aborts() {
  Wait wait(Wait::kForMemory);
  nccl::wait_for_aborts([&] { wait.pause(); });
}

}  // namespace

bool messages_go_direct() { return settings.gpu_transport == "mpi" && mpi::may_be_cuda_aware(); }

Routes::Routes(Group group, Transport& host)
    : group_(group),
      host_(host),
      host_compares_calls_(settings.check || settings.strict || host.kind() == TransportKind::kShm),
      staged_(make_staged(host, group.rank, group.size)) {}

void Routes::negotiate(const Device& device) {
  const std::string& wanted = settings.gpu_transport;
  std::vector<RankInfo> infos(group_.size);
  infos[group_.rank] = {CudaDevice::of(device).uuid(), settings.node,
                        wanted != "mpi" && nccl::load(), messages_go_direct()};
  mpi::Allgather(mpi::constants.in_place, sizeof(RankInfo), mpi::constants.byte, infos.data(),
                 sizeof(RankInfo), mpi::constants.byte, group_.comm);
  warn_of_idle_gpus(infos, group_.rank);

  const bool nccl = std::ranges::all_of(infos, &RankInfo::nccl);
  const bool aware_mpi = std::ranges::all_of(infos, &RankInfo::aware_mpi);
  if (wanted == "mpi" && !aware_mpi) {
    throw RecoverableError(
        "MPIJAX_GPU_TRANSPORT=mpi, but the MPI library reports no CUDA support; set it to staged "
        "or nccl");
  }
  if (wanted == "nccl" && !nccl) {
    throw RecoverableError(
        "MPIJAX_GPU_TRANSPORT=nccl, but a rank cannot load libnccl.so.2; install NCCL, or set "
        "MPIJAX_GPU_TRANSPORT=staged");
  }
  std::set<Uuid> gpus;
  for (const RankInfo& theirs : infos) gpus.insert(theirs.gpu);
  if (nccl && gpus.size() == infos.size()) {  // NCCL rejects two ranks on one GPU.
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
  is_negotiated_ = true;
}

Transport& Routes::run(const Collective& original) {
  // A barrier is always staged, which also waits for the stream. In the other two cases some ranks
  // may be on the CPU, so there is no negotiation and the signature stays the same.
  if (original.kind == Kind::kBarrier || original.in_pieces || settings.gpu_transport == "staged") {
    staged_->run(original);
    return *staged_;
  }
  // Change the signature, so that a rank that makes this call on the CPU is reported as a mismatch.
  const std::string what = text(original.call->what, " on a GPU");
  const Call call{what, original.call->site, ~original.call->signature};
  Collective c = original;
  c.call = &call;

  // The direct transports do not compare the ranks' calls. A barrier on the host transport does, if
  // that transport compares calls at all.
  const auto compare_calls = [&] {
    if (host_compares_calls_) host_.run({.kind = Kind::kBarrier, .call = &call});
  };
  if (!is_negotiated_) {
    finish_aborts();
    compare_calls();
    negotiate(*c.device);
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
