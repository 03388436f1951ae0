#include "monitor/stall_report.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "util/error.h"

namespace hvdtf {
namespace {

constexpr size_t kMostShown = 5;
constexpr size_t kComparedBytes = 100;

// Tensors that the same ranks are waiting for.
struct Group {
  std::vector<int> ranks;
  const Status::Wait* first;
  size_t count;
};

std::vector<Group> group_waits(const std::vector<Status>& statuses) {
  std::map<std::pair<int, std::string>, std::vector<int>> askers;
  for (size_t rank = 0; rank < statuses.size(); ++rank) {
    for (const Status::Wait& wait : statuses[rank].waits) {
      if (!is_message(wait.kind)) askers[{wait.set, wait.name}].push_back(rank);
    }
  }
  std::vector<Group> groups;
  std::map<std::tuple<int, std::vector<int>, std::string>, size_t> index_of;
  for (size_t rank = 0; rank < statuses.size(); ++rank) {
    for (const Status::Wait& wait : statuses[rank].waits) {
      const std::vector<int> alone{static_cast<int>(rank)};
      const std::vector<int>& ranks = is_message(wait.kind) ? alone : askers[{wait.set, wait.name}];
      if (ranks.front() != static_cast<int>(rank)) continue;
      auto [place, is_new] =
          index_of.try_emplace({wait.set, ranks, peer_text(wait.kind, wait.peer)}, groups.size());
      if (is_new) groups.push_back({ranks, &wait, 0});
      ++groups[place->second].count;
    }
  }
  // The odd one out is the likeliest cause.
  std::stable_sort(groups.begin(), groups.end(),
                   [](const Group& a, const Group& b) { return a.ranks.size() < b.ranks.size(); });
  return groups;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  a.remove_prefix(a.size() - std::min(a.size(), kComparedBytes));
  b.remove_prefix(b.size() - std::min(b.size(), kComparedBytes));
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c != b[j - 1])});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

const std::string& nearest_name(const std::string& name, const std::vector<Status::Wait>& waits) {
  std::vector<size_t> distances;
  for (const Status::Wait& wait : waits) distances.push_back(edit_distance(name, wait.name));
  return waits[std::min_element(distances.begin(), distances.end()) - distances.begin()].name;
}

const char* choose(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

// What the other end of a send or receive has asked for, towards the rank that waits.
std::string describe_peer(const Status::Wait& wait, int rank, const std::vector<Status>& statuses,
                          const std::vector<int>& silent) {
  if (wait.peer == HVDTF_ANY_SOURCE || std::binary_search(silent.begin(), silent.end(), wait.peer))
    return "";
  std::vector<Status::Wait> candidates;
  for (const Status::Wait& theirs : statuses[wait.peer].waits) {
    if (is_message(theirs.kind) && theirs.kind != wait.kind && theirs.set == wait.set &&
        (theirs.peer == rank || theirs.peer == HVDTF_ANY_SOURCE))
      candidates.push_back(theirs);
  }
  const std::string line = text("\n    rank ", wait.peer,
                                wait.kind == HVDTF_SEND ? " never asked for it" : " never sent it");
  if (candidates.empty()) return line;
  auto is_same = [&](const Status::Wait& theirs) { return theirs.name == wait.name; };
  if (std::any_of(candidates.begin(), candidates.end(), is_same)) {
    return text("\n    rank ", wait.peer, " waits under that name too. If it is a gradient, ",
                "the two run their backward passes in different orders");
  }
  return text(line, "; its nearest name is ", quote(nearest_name(wait.name, candidates)));
}

std::string describe_group(const Group& group, const std::vector<Status>& statuses,
                           const std::vector<int>& silent, const ProcessSetTable& process_sets) {
  const Status::Wait& wait = *group.first;
  std::string lines =
      text("\n  ", rank_list(group.ranks), choose(group.ranks, " waits", " wait"), " for ",
           kind_name(wait.kind), wait.name.empty() ? "" : " " + quote(wait.name),
           peer_text(wait.kind, wait.peer));
  if (wait.set != 0) lines += text(" in process set ", wait.set);
  if (!wait.origin.empty()) lines += text(" (built at ", printable(wait.origin), ")");
  if (group.count > 1) lines += text(" and ", group.count - 1, " more");
  if (is_message(wait.kind)) return lines + describe_peer(wait, group.ranks[0], statuses, silent);

  std::vector<int> absent;
  for (int rank : process_sets.ranks(wait.set)) {
    auto has = [&](auto& ranks) { return std::binary_search(ranks.begin(), ranks.end(), rank); };
    if (!has(group.ranks) && !has(silent)) absent.push_back(rank);
  }
  if (absent.empty()) return lines;
  lines += text("\n    ", rank_list(absent), " never asked for it");
  for (int rank : absent) {
    if (statuses[rank].waits.empty()) continue;
    return text(lines, "; the nearest name that rank ", rank, " did ask for is ",
                quote(nearest_name(wait.name, statuses[rank].waits)));
  }
  return lines;
}

}  // namespace

std::string rank_list(const std::vector<int>& ranks) {
  std::string list = choose(ranks, "rank ", "ranks ");
  for (size_t first = 0, runs = 0; first < ranks.size(); ++runs) {
    if (runs == kMostShown) return text(list, " and ", ranks.size() - first, " more");
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    list += text(first ? ", " : "", ranks[first]);
    if (last > first) list += text("-", ranks[last]);
    first = last + 1;
  }
  return list;
}

std::string report_silence(const Topology& topology, const std::vector<int>& silent) {
  std::map<std::string, std::vector<int>> by_host;
  for (int rank : silent) by_host[topology.hostnames[rank]].push_back(rank);
  std::string who;
  size_t shown = 0;
  for (const auto& [host, ranks] : by_host) {
    if (shown == kMostShown) break;
    who += text(shown++ ? ", " : "", rank_list(ranks), " on ", printable(host));
  }
  if (shown < by_host.size()) who += text(" and ranks on ", by_host.size() - shown, " more hosts");
  return text(who, choose(silent, " is", " are"),
              " not responding: frozen, dead, or cut off from the network.");
}

std::string report_waits(const std::vector<Status>& statuses, const std::vector<int>& silent,
                         const ProcessSetTable& process_sets) {
  std::vector<Group> groups = group_waits(statuses);
  std::string lines;
  size_t hidden = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (i < kMostShown) {
      lines += describe_group(groups[i], statuses, silent, process_sets);
    } else {
      hidden += groups[i].count;
    }
  }
  if (hidden > 0) lines += text("\n  ", hidden, " more tensors are waiting");

  std::vector<int> leaving, running;
  for (size_t rank = 0; rank < statuses.size(); ++rank) {
    if (std::binary_search(silent.begin(), silent.end(), rank)) continue;
    (statuses[rank].times.leaving > 0 ? leaving : running).push_back(rank);
  }
  if (leaving.empty()) return lines;
  lines += text("\n  ", rank_list(leaving), choose(leaving, " has", " have"), " finished");
  if (running.empty()) return lines;
  return text(lines, ", but ", rank_list(running), choose(running, " is", " are"),
              " still running, or waiting in an MPI call of the script's own");
}

}  // namespace hvdtf
