//go:build bench

package bench

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

type section string

const (
	warm      section = "Warm"
	cold      section = "Cold"
	sustained section = "Sustained"
)

// target judges the ratio of ours to the peer's, or the time that ours adds. The zero target only reports.
type target struct {
	text string
	met  func(ratio float64, added time.Duration) bool
}

func atMost(limit float64) target {
	return target{fmt.Sprint("≤ ", limit), func(ratio float64, _ time.Duration) bool { return ratio <= limit }}
}

func atLeast(limit float64) target {
	return target{fmt.Sprint("≥ ", limit), func(ratio float64, _ time.Duration) bool { return ratio >= limit }}
}

func addsAtMost(limit time.Duration) target {
	return target{"adds ≤ " + show(limit), func(_ float64, added time.Duration) bool { return added <= limit }}
}

var lines = map[section][]string{}

func addLine(s section, cells ...string) {
	lines[s] = append(lines[s], "| "+strings.Join(cells, " | ")+" |")
}

func (r row) report(ours, peer timing) {
	our, their := ours.percentile(50), peer.percentile(50)
	ratio := our.Seconds() / their.Seconds()
	ratioText := fmt.Sprintf("%.3g", ratio)
	if r.loops > 0 {
		ratio = ours.rate() / peer.rate()
		ratioText = fmt.Sprintf("%.3g (%.0f to %.0f a second)", ratio, ours.rate(), peer.rate())
	}
	result := ""
	if r.target.met != nil {
		result = verdict(r.target.met(ratio, our-their))
	}
	addLine(r.section, r.work, fmt.Sprint(len(ours.samples)), show(our), show(ours.percentile(99)),
		r.peer.name, show(their), show(peer.percentile(99)), ratioText, r.target.text, result)
}

// reportFigure adds a figure that has no peer, and must stay under a limit.
func reportFigure(s section, what string, figure, limit float64, unit string) {
	addLine(s, what, "", fmt.Sprintf("%.2f %s", figure, unit), "", "", "", "", "", fmt.Sprint("< ", limit, " ", unit), verdict(figure < limit))
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**MISSED**"
}

func show(d time.Duration) string {
	if d >= 999*time.Millisecond {
		return fmt.Sprintf("%.2f s", d.Seconds())
	}
	return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
}

func printReport() {
	if len(lines) == 0 {
		return
	}
	fmt.Printf("\n%s\n\n", hardware())
	if testing.Short() {
		fmt.Print("A quick run: these figures only show that the rows work.\n\n")
	}
	fmt.Println("| Work | Samples | p50 | p99 | Beside | Its p50 | Its p99 | Ratio | Target | Result |")
	fmt.Println("|---|--:|--:|--:|---|--:|--:|--:|---|---|")
	for _, s := range []section{warm, cold, sustained} {
		if len(lines[s]) > 0 {
			fmt.Printf("| **%s** |%s\n%s\n", s, strings.Repeat(" |", 9), strings.Join(lines[s], "\n"))
		}
	}
	fmt.Println()
}

func hardware() string {
	model, version := runtime.GOARCH, 1
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 && cpus[0].ModelName != "" {
			model = cpus[0].ModelName
		}
	}
	if cgroups.IsCgroup2UnifiedMode() {
		version = 2
	}
	var system unix.Sysinfo_t
	var kernel unix.Utsname
	_, _ = unix.Sysinfo(&system), unix.Uname(&kernel) // they fail only on a bad pointer
	return fmt.Sprintf("%d cores of %s, %.0f GiB, Linux %s, cgroup v%d, as an ordinary user. Peers: %s.",
		runtime.NumCPU(), model, float64(system.Totalram)*float64(system.Unit)/(1<<30),
		unix.ByteSliceToString(kernel.Release[:]), version, peerVersions())
}
