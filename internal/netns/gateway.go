package netns

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Every link has the same addresses, from the range set aside for benchmarks.
const (
	gatewayIP = "198.18.0.1"
	sandboxIP = "198.18.0.2"
	linkBits  = 30
	dnsPort   = 53
	relayPort = 1
)

// A gateway is the supervisor's sockets in a gateway namespace. They alone keep it alive.
type gateway struct {
	tcp *net.TCPListener
	udp *net.UDPConn
}

// build leaves the calling thread in the new namespace.
func (g *gateway) build(pid int) error {
	sandbox, err := openSandbox(pid)
	if err != nil {
		return err
	}
	defer sandbox.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("create a network namespace: %w", err)
	}
	if err := addVeth(pid, sandbox); err != nil {
		return err
	}
	if err := redirectTCP(); err != nil {
		return fmt.Errorf("add the DNAT rule: %w (the kernel needs the modules nf_tables, nft_chain_nat and nft_nat)", err)
	}
	if g.tcp, err = net.ListenTCP("tcp4", &net.TCPAddr{IP: net.ParseIP(gatewayIP), Port: relayPort}); err != nil {
		return err
	}
	g.udp, err = net.ListenUDP("udp4", &net.UDPAddr{IP: net.ParseIP(gatewayIP), Port: dnsPort})
	return err
}

func (g *gateway) close() (err error) {
	if g.tcp != nil {
		err = g.tcp.Close()
	}
	if g.udp != nil {
		err = errors.Join(err, g.udp.Close())
	}
	return err
}

// openSandbox returns a handle on pid's namespace that works from any other.
func openSandbox(pid int) (*netlink.Handle, error) {
	if err := enter(pid); err != nil {
		return nil, err
	}
	sandbox, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	// A wrong pid must not let root rewire the host.
	addrs, err := sandbox.AddrList(nil, netlink.FAMILY_ALL)
	if err == nil && slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return !a.IP.IsLoopback() }) {
		err = fmt.Errorf("process %d already has a network", pid)
	}
	if err != nil {
		sandbox.Close()
		return nil, err
	}
	return sandbox, nil
}

// addVeth joins the calling thread's namespace to the sandbox's.
func addVeth(pid int, sandbox *netlink.Handle) error {
	here, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	defer here.Close()
	// The peer is made in place, since moving it would wait for RCU. Were the two
	// ends' indexes equal, the kernel could take a second to notice the carrier.
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.Index, veth.NumRxQueues, veth.NumTxQueues = "gateway", 1000, 1, 1
	veth.PeerName, veth.PeerNamespace = "eth0", netlink.NsPid(pid)
	veth.HardwareAddr, veth.PeerHardwareAddr = macOf(gatewayIP), macOf(sandboxIP)
	if err := here.LinkAdd(veth); err != nil {
		return fmt.Errorf("create a veth pair: %w (the kernel needs the module veth)", err)
	}
	peer, err := sandbox.LinkByName(veth.PeerName)
	if err != nil {
		return fmt.Errorf("find %s: %w", veth.PeerName, err)
	}
	if err := errors.Join(bringUp(here, veth, gatewayIP, sandboxIP), bringUp(sandbox, peer, sandboxIP, gatewayIP)); err != nil {
		return fmt.Errorf("bring up the veth pair: %w", err)
	}
	if err := addRoutes(sandbox, peer); err != nil {
		return fmt.Errorf("add the sandbox's routes: %w", err)
	}
	return awaitCarrier(here, veth)
}

func bringUp(h *netlink.Handle, link netlink.Link, ip, peerIP string) error {
	// With no IPv6 address there is no route, and IPv6 fails at once.
	const generateNone = 1
	if err := h.LinkSetIP6AddrGenMode(link, generateNone); err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		return err
	}
	if err := h.AddrAdd(link, &netlink.Addr{IPNet: ipNet(ip, linkBits)}); err != nil {
		return err
	}
	if err := h.LinkSetUp(link); err != nil {
		return err
	}
	// All namespaces share the host's limit of 1024 learnt neighbours; permanent ones do not count.
	return h.NeighAdd(&netlink.Neigh{
		LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: net.ParseIP(peerIP), HardwareAddr: macOf(peerIP),
	})
}

func macOf(ip string) net.HardwareAddr {
	const locallyAdministered = 2
	return append(net.HardwareAddr{locallyAdministered, 0}, net.ParseIP(ip).To4()...)
}

// addRoutes sends everything to the gateway, except that UDP and ICMP have no route
// beyond it. An ICMP error would not do: unconnected sockets never hear of one.
func addRoutes(h *netlink.Handle, link netlink.Link) error {
	errs := []error{h.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(gatewayIP)})}
	toGateway := netlink.NewRule()
	toGateway.Priority, toGateway.Dst, toGateway.Table = 1, ipNet(gatewayIP, linkBits), unix.RT_TABLE_MAIN
	errs = append(errs, h.RuleAdd(toGateway))
	for _, protocol := range []int{unix.IPPROTO_UDP, unix.IPPROTO_ICMP} {
		rule := netlink.NewRule()
		rule.Priority, rule.IPProto, rule.Type = 2, protocol, unix.FR_ACT_UNREACHABLE
		errs = append(errs, h.RuleAdd(rule))
	}
	return errors.Join(errs...)
}

// awaitCarrier waits for the kernel's worker to start the end that came up first.
// Until then it drops packets, and the first connection would take a second.
func awaitCarrier(h *netlink.Handle, link netlink.Link) error {
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(100 * time.Microsecond) {
		now, err := h.LinkByIndex(link.Attrs().Index)
		if err != nil || now.Attrs().OperState == netlink.OperUp {
			return err
		}
	}
	return errors.New("the veth pair did not come up")
}

func ipNet(ip string, bits int) *net.IPNet {
	return &net.IPNet{IP: net.ParseIP(ip).To4(), Mask: net.CIDRMask(bits, 32)}
}
